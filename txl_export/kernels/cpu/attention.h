// Relative attention over a ring, as one operator: three products on the tile, and a softmax.
//
// The position table runs by falling distance, so a query's terms lie in the same order as its
// keys, and the relative shift is an unaligned load.
#pragma once

#include "product.h"
#include "rowwise.h"

namespace txl {
namespace {

// A head's floats in the memory's format, side by side, and their scale.
float encode(const AttentionShape& s, const float* source, float* padded, char* out) {
  const int width = round_up(s.d_head, kLane);
  if (width != s.d_head) {
    memset(padded + width - kLane, 0, 4 * kLane);
    source = static_cast<float*>(memcpy(padded, source, 4 * s.d_head));
  }
  F size{}, poison{};
  for (int i = 0; i < width; i += W) {
    F x = load<F>(source + i);
    if (s.format == Format::kFloat32) store(out + 4 * i, x);
    if (s.format == Format::kFloat16) store(out + 2 * i, to_float16(x));
    if (s.format == Format::kBfloat16) store(out + 2 * i, to_bfloat16(x));
    size = larger(size, larger(x, -x)), poison += x;
  }
  if (s.format != Format::kScaledInt8) return 1;
  const float scale = most(max_of(size) / 127, 1e-30f);
  for (int i = 0; i < width; i += W) {
    store(out + i, low_bytes(nearest(load<F>(source + i) * (1 / scale))));
  }
  return scale + 0 * sum_of(poison);
}

template <class Word>
TXL_INLINE void scatter(const char* words, int count, char* out, ptrdiff_t stride) {
  for (int i = 0; i < count; ++i) store(out + i * stride, load<Word>(words + i * sizeof(Word)));
}

void put_key(const AttentionShape& s, Keys keys, int column, const float* key, float* scratch) {
  char* words = reinterpret_cast<char*>(scratch + round_up(s.d_head, kLane));
  const float scale = encode(s, key, scratch, words);
  if (keys.scales) keys.scales[column] = scale;
  const int size = column_bytes(s.format), lines = lines_of(s.format, s.d_head);
  char* out =
      keys.data + column / kStrip * strip_bytes(s.format, s.d_head) + column % kStrip * size;
  if (size == 4) scatter<uint32_t>(words, lines, out, 4 * kStrip);
  if (size == 2) scatter<uint16_t>(words, lines, out, 2 * kStrip);
  if (size == 1) scatter<uint8_t>(words, lines, out, kStrip);
}

void put_value(const AttentionShape& s, Values values, int slot, const float* value,
               float* scratch) {
  const int width = round_up(s.d_head, kLane);
  const ptrdiff_t line = width * column_bytes(s.format);
  if (s.format != Format::kBfloat16) {
    const float scale = encode(s, value, scratch, values.data + slot * line);
    if (values.scales) values.scales[slot] = scale;
    return;
  }
  char *words = reinterpret_cast<char*>(scratch + width), *pairs = values.data + slot / 2 * line;
  encode(s, value, scratch, words);
  for (int i = 0; i < width; i += W) {
    U half = __builtin_convertvector(load<Halves>(words + 2 * i), U), old = load<U>(pairs + 4 * i);
    store(pairs + 4 * i, slot % 2 ? (old & 0xffff) | half << 16 : (old & 0xffff0000) | half);
  }
}

// A few queries at a time, so that their scores stay in the cache. Times count from the ring's
// start, and never go below 0.
template <Format format>
class Queries {
 public:
  Queries(const Attention& at, Span queries, float* scratch)
      : at_(at),
        s_(*at.shape),
        queries_(queries),
        score_stride_(score_floats(s_)),
        term_stride_(term_floats(s_)),
        head_stride_(round_up(s_.d_head, kStrip)),
        scores_(scratch),
        terms_(scores_ + kQueriesAtOnce * score_stride_ + kLane),
        mixed_(terms_ - kLane + kQueriesAtOnce * term_stride_),
        narrowed_(mixed_ + kQueriesAtOnce * head_stride_),
        types_(narrowed_ + kQueriesAtOnce * head_stride_) {
    const int earliest = at.start + queries.first, latest = earliest + queries.count - 1;
    low_ = oldest(earliest) / kLane * kLane, high_ = round_up(newest(latest) + 1, kLane);
    first_column_ = most(0, s_.clamp - (latest - oldest(latest))) / kLane * kLane;
    end_column_ = round_up(least(s_.distances, s_.clamp + newest(earliest) - earliest + 1), kLane);
  }

  // q.k and q.R for one part of the keys and of the distances.
  void score(int part, int parts, Ahead memory, Ahead table, float* own_narrowed = nullptr) {
    const float* q = at_.queries.data + queries_.first * at_.queries.stride;
    Tile t{reinterpret_cast<const char*>(q),
           4 * at_.queries.stride,
           nullptr,
           kStrip * column_bytes(format),
           lines_of(format, s_.d_head),
           nullptr,
           0,
           false};
    if (narrows(format)) {
      char* out = reinterpret_cast<char*>(own_narrowed ? own_narrowed : narrowed_);
      t.a = out, t.a_stride = 4 * head_stride_;
      for (int i = 0; i < queries_.count; ++i) {
        narrow_to_bfloat16(q + i * at_.queries.stride, s_.d_head, out + i * t.a_stride);
      }
    }
    t.c = terms_ + first_column_, t.c_stride = term_stride_;
    against(t, at_.positions.data, first_column_, end_column_, INT32_MAX / kStrip, part, parts,
            table);
    t.c = scores_, t.c_stride = score_stride_;
    against(t, at_.keys.data, low_, high_, s_.ring / kStrip, part, parts, memory);
  }

  void take_scores(const float* shared) {
    memcpy(scores_, shared, 4 * (high_ - low_));
    const ptrdiff_t at = terms_ + first_column_ - scores_;
    memcpy(scores_ + at, shared + at, 4 * (end_column_ - first_column_));
  }

  void mix(Span features, Ahead memory) {
    if (at_.type_key) {
      for (int time = low_; time < high_; ++time) {
        const int i = time - at_.start;
        types_[time - low_] = at_.types && i >= 0 && i < at_.length ? float(at_.types[i]) : 0;
      }
    }
    float totals[kQueriesAtOnce];
    for (int i = 0; i < queries_.count; ++i) totals[i] = weigh(i, add_terms(i));

    const ptrdiff_t line = round_up(s_.d_head, kLane) * column_bytes(format);
    for (int time = low_, run; time < high_; time += run) {
      const int slot = time % s_.ring, depth = depth_of(format);
      run = least(high_ - time, s_.ring - slot);
      Tile t{reinterpret_cast<char*>(scores_) + activation_bytes<format>((time - low_) / depth),
             4 * score_stride_,
             at_.values.data + slot / depth * line,
             line,
             run / depth,
             mixed_,
             head_stride_,
             time > low_};
      sweep<format>(t, queries_.count, features, memory);
    }
    const int end = least(features.first + features.count, s_.d_head);
    for (int i = 0; i < queries_.count; ++i) {
      const float *mixed = mixed_ + i * head_stride_, inverse = 1 / totals[i];
      float* out = at_.out.data + (queries_.first + i) * at_.out.stride;
      int f = features.first;
      for (; f + W <= end; f += W) store(out + f, load<F>(mixed + f) * inverse);
      for (; f < end; ++f) out[f] = mixed[f] * inverse;  // the next head's features follow
    }
  }

  float* narrowed() const { return narrowed_; }

 private:
  int oldest(int time) const { return most(at_.start - at_.remembered, time - s_.furthest); }
  int newest(int time) const { return s_.bidirectional ? at_.start + at_.length - 1 : time; }

  // Columns [low, high) of a matrix whose strips form a ring. `t.c` is where column `low` goes.
  void against(Tile t, const char* matrix, int low, int high, int ring, int part, int parts,
               Ahead ahead) const {
    const int first_strip = low / kStrip, strips = ceil_div(high, kStrip) - first_strip;
    float* const out = t.c;
    for (int i = strips * part / parts; i < strips * (part + 1) / parts; ++i) {
      const int strip = first_strip + i, from = most(low, strip * kStrip);
      t.b = matrix + strip % ring * (t.lines * t.b_stride) + from % kStrip * column_bytes(format);
      t.c = out + (from - low);
      sweep<format>(t, queries_.count, {0, least(high, (strip + 1) * kStrip) - from}, ahead);
    }
  }

  // Completes one query's scores, hides the keys that it may not see, and gives the highest.
  float add_terms(int i) {
    float *scores = scores_ + i * score_stride_, *terms = terms_ + i * term_stride_;
    for (int c = first_column_; c < end_column_; c += W) {
      F term = load<F>(terms + c);
      if (format == Format::kScaledInt8) term *= load<F>(at_.positions.scales + c);
      store(terms + c, term + load<F>(at_.position_bias + c));
    }
    // Beyond the clamp, a load finds the last term over and over.
    const int last_column = least(end_column_, s_.distances) - 1;
    const F before = splat(terms[first_column_]), after = splat(terms[last_column]);
    store(terms + first_column_ - W, before), store(terms + last_column, after);

    const int query = queries_.first + i, time = at_.start + query;
    const int from = oldest(time) - low_, to = newest(time) - low_, shift = s_.clamp - time + low_;
    const F differing = splat(at_.type_key ? type_term(query) : 0);
    const float own_type = at_.type_key ? types_[time - low_] : 0;
    const int count = high_ - low_, lowest = first_column_ - W, ring = s_.ring;
    const float *types = at_.type_key ? types_ : nullptr, *scales = at_.keys.scales;
    F best = splat(-kInfinity);
    for (int j = 0, slot = low_ % ring; j < count; j += W, slot = slot + W < ring ? slot + W : 0) {
      F score = load<F>(scores + j);
      if (format == Format::kScaledInt8) score *= load<F>(scales + slot);
      score += load<F>(terms + least(most(j + shift, lowest), last_column));
      if (types) score += load<F>(types + j) != own_type ? differing : F{};
      if (j < from || j + W > to) {
        score = (U)(lanes() + (j - from)) <= uint32_t(to - from) ? score : splat(-kInfinity);
      }
      store(scores + j, score);
      best = larger(score, best);
    }
    return max_of(best);
  }

  float type_term(int query) const {
    const float* q = at_.queries.data + query * at_.queries.stride;
    float term = at_.type_key[s_.d_head];
    for (int f = 0; f < s_.d_head; ++f) term += q[f] * at_.type_key[f];
    return term;
  }

  // Turns scores into weights, in place and as the product with the values reads them.
  float weigh(int i, float best) {
    float* scores = scores_ + i * score_stride_;
    const float* scales = at_.values.scales;
    const int count = high_ - low_, ring = s_.ring;
    F total{};
    for (int j = 0, slot = low_ % ring; j < count; j += W, slot = slot + W < ring ? slot + W : 0) {
      F weight = exponential(load<F>(scores + j) - best);
      total += weight;
      if (format == Format::kScaledInt8) weight *= load<F>(scales + slot);
      if (narrows(format)) {
        store(reinterpret_cast<char*>(scores) + 2 * j, to_bfloat16(weight));
      } else {
        store(scores + j, weight);
      }
    }
    return sum_of(total);
  }

  const Attention& at_;
  const AttentionShape& s_;
  const Span queries_;
  const ptrdiff_t score_stride_, term_stride_, head_stride_;
  float *const scores_, *const terms_, *const mixed_, *const narrowed_, *const types_;
  int low_, high_;                 // the keys' times
  int first_column_, end_column_;  // of the position table
};

template <class Work>
TXL_INLINE void in_format(Format format, Work work) {
  if (format == Format::kFloat32) work(Tag<Format::kFloat32>{});
  if (format == Format::kFloat16) work(Tag<Format::kFloat16>{});
  if (format == Format::kBfloat16) work(Tag<Format::kBfloat16>{});
  if (format == Format::kScaledInt8) work(Tag<Format::kScaledInt8>{});
}

void attend(const Attention& at, Span queries, float* scratch) {
  in_format(at.shape->format, [&](auto tag) {
    const int blocks = ceil_div(queries.count, kQueriesAtOnce);
    for (int i = 0, done = 0; i < blocks; ++i) {
      const int count = ceil_div(queries.count - done, blocks - i);
      const Ahead memory{at.next_memory, i, blocks}, table{at.next_positions, i, blocks};
      Queries<decltype(tag)::value> block(at, {queries.first + done, count}, scratch);
      block.score(0, 1, memory, table);
      block.mix({0, round_up(at.shape->d_head, kLane)}, memory);
      done += count;
    }
  });
}

void score_part(const Attention& at, int part, int parts, float* shared, float* scratch) {
  in_format(at.shape->format, [&](auto tag) {
    using Lone = Queries<decltype(tag)::value>;
    Lone(at, {0, 1}, shared).score(part, parts, {}, {}, Lone(at, {0, 1}, scratch).narrowed());
  });
}

void mix_part(const Attention& at, Span features, const float* shared, float* scratch) {
  in_format(at.shape->format, [&](auto tag) {
    Queries<decltype(tag)::value> lone(at, {0, 1}, scratch);
    lone.take_scores(shared);
    lone.mix(features, {});
  });
}

}  // namespace
}  // namespace txl
