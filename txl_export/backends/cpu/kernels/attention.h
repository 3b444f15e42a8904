// Relative attention over a ring, as one operator: three products on the tile, and a softmax.
//
// The position table runs by falling distance, so a query's terms lie in the same order as its
// keys, and the relative shift is an unaligned load.
#pragma once

#include "product.h"

namespace txl {
namespace {

// Narrows weights to 16-bit integers in place, and gives their scale. Their total, times 127, has
// to fit a 32-bit sum.
float narrow_to_int16(float* weights, int count, float largest, float total) {
  const float scale = most(most(largest / 32767, total / 16e6f), 1e-30f), inverse = 1 / scale;
  char* const out = reinterpret_cast<char*>(weights);
  for (int i = 0; i < count; i += W) {
    store(out + 2 * i, low_halves(nearest(load<F>(weights + i) * inverse)));
  }
  return scale + 0 * total;
}

// A few queries at a time, so that their scores stay in the cache. Times count from the ring's
// start, and never go below 0.
template <Format format>
class Queries {
  static constexpr bool kScaled = format == Format::kScaledInt8;
  static constexpr Format kKeys = key_format(format);
  // The matrix unit sums 32 bf16 products in a step, which must start alike in every block.
  static constexpr int kKeyRun = has_matrix_unit(format) && !kScaled ? 2 * kLane : kLane;
  static constexpr int kNoRing = INT32_MAX / kStrip;

 public:
  static constexpr int kMost = least(kMostQueries, sweep_rows(format));

  // `terms` keeps the position terms outside the scratch.
  Queries(const Attention& at, Span queries, float* scratch, float* terms = nullptr)
      : at_(at),
        s_(*at.shape),
        queries_(queries),
        score_stride_(score_floats(s_)),
        term_stride_(term_floats(s_)),
        head_stride_(round_up(s_.d_head, kStrip)),
        scores_(scratch),
        terms_((terms ? terms : scores_ + kMost * score_stride_) + kLane),
        mixed_(scores_ + kMost * (score_stride_ + term_stride_)),
        narrowed_(mixed_ + kMost * head_stride_),
        types_(narrowed_ + kMost * head_stride_),
        key_scales_(types_ + score_stride_),
        value_scales_(key_scales_ + score_stride_) {
    const int earliest = at.start + queries.first, latest = earliest + queries.count - 1;
    low_ = oldest(earliest) / kKeyRun * kKeyRun, high_ = round_up(newest(latest) + 1, kKeyRun);
    first_column_ = most(0, s_.clamp - (latest - oldest(latest))) / kLane * kLane;
    end_column_ = round_up(least(s_.distances, s_.clamp + newest(earliest) - earliest + 1), kLane);
    for (int i = 0; i < queries.count; ++i) rounded_[i] = narrow_query(i);
  }

  // q.R and q.k, for one part of the distances and of the keys. `rows` is scratch to write them to.
  void score(int part, int parts, Ahead memory, Ahead table, float* rows) const {
    against(at_.positions.data, first_column_, end_column_, kNoRing,
            {rows + (terms_ - scores_) + first_column_, term_stride_}, part, parts, table);
    score_keys(part, parts, memory, rows);
  }
  template <int rows_at_most = kMost, class Plan>
  void score_keys(int part, int parts, Plan memory, float* rows) const {
    against<rows_at_most>(at_.keys.data, low_, high_, s_.ring / kStrip, {rows, score_stride_}, part,
                          parts, memory);
  }
  template <class Plan>
  void score_positions(int first, int end, Plan ahead) const {
    against(at_.positions.data, first, end, kNoRing, {terms_ + first, term_stride_}, 0, 1, ahead);
  }
  int first_column() const { return first_column_; }

  // The keys, in whole strips, and then the values. What is written before it is read comes first.
  void list_memory(ReadAhead& list) const {
    const size_t strip = key_strip_bytes(s_);
    const int newest = at_.start % s_.ring;
    list.add(values_from(newest), value_line());
    list.add(at_.keys.data + newest / kStrip * strip, strip);
    each_run([&](int done, int slot, int run) {
      const int first = slot / kStrip,
                end = ceil_div(slot + run, kStrip) - (low_ + done + run == high_);
      list.add(at_.keys.data + first * strip, (end - first) * strip);
    });
    each_run([&](int, int slot, int run) {
      list.add(values_from(slot), run / depth_of(format) * value_line());
    });
  }

  // Both are read from the middle of the ring. The values arrive during the softmax.
  void prefetch_keys() const {
    prefetch(at_.keys.data, low_ % s_.ring / kStrip * key_strip_bytes(s_));
  }
  void prefetch_values() const { prefetch(values_from(low_ % s_.ring), 0, 3 * kStreamingDistance); }

  void take_scores(const float* rows) {
    memcpy(scores_, rows, 4 * (high_ - low_));
    const ptrdiff_t at = terms_ + first_column_ - scores_;
    memcpy(scores_ + at, rows + at, 4 * (end_column_ - first_column_));
  }

  // The softmax, and its product with some features of the values.
  template <int rows_at_most = kMost, class Plan>
  void mix(Span features, Plan memory) {
    line_up_keys();
    // A pass at a time, so that one query's last steps overlap the next one's first.
    float peaks[kMost], factors[kMost];
    for (int i = 0; i < queries_.count; ++i) complete_terms(i);
    for (int i = 0; i < queries_.count; ++i) {
      peaks[i] = at_.type_key ? complete_scores<true>(i) : complete_scores<false>(i);
    }
    for (int i = 0; i < queries_.count; ++i) factors[i] = weigh(i, peaks[i]);

    each_run([&](int done, int slot, int run) {
      const int depth = depth_of(format);
      Tile t{reinterpret_cast<char*>(scores_) + activation_bytes<format>(done / depth),
             4 * score_stride_,
             values_from(slot),
             value_line(),
             run / depth,
             mixed_,
             head_stride_,
             done > 0};
      sweep<format, rows_at_most>(t, queries_.count, features, memory);
    });
    const int end = least(features.first + features.count, s_.d_head);
    for (int i = 0; i < queries_.count; ++i) {
      const float* mixed = mixed_ + i * head_stride_;
      float* out = at_.out.data + (queries_.first + i) * at_.out.stride;
      int f = features.first;
      for (; f + W <= end; f += W) store(out + f, load<F>(mixed + f) * factors[i]);
      for (; f < end; ++f) out[f] = mixed[f] * factors[i];  // the next head's features follow
    }
  }

 private:
  int oldest(int time) const { return most(at_.start - at_.remembered, time - s_.furthest); }
  int newest(int time) const { return s_.bidirectional ? at_.start + at_.length - 1 : time; }
  const float* query(int i) const {
    return at_.queries.data + (queries_.first + i) * at_.queries.stride;
  }
  ptrdiff_t value_line() const { return round_up(s_.d_head, kLane) * column_bytes(format); }
  const char* values_from(int slot) const {
    return at_.values.data + slot / depth_of(format) * value_line();
  }

  // Calls work(keys so far, slot, keys) for each stretch that doesn't wrap.
  template <class Work>
  TXL_INLINE void each_run(Work work) const {
    for (int time = low_, slot = low_ % s_.ring, run; time < high_; time += run, slot = 0) {
      run = least(high_ - time, s_.ring - slot);
      work(time - low_, slot, run);
    }
  }

  Quantization narrow_query(int i) const {
    const float* q = query(i);
    char* out = reinterpret_cast<char*>(narrowed_ + i * head_stride_);
    if (!kScaled) {
      if (narrows(format)) narrow_to_bfloat16(q, s_.d_head, out);
      return {1, 0};
    }
    auto features = [&](int f) { return first(load<F>(q + f), s_.d_head - f, 0); };
    F largest{}, poison{}, sum{};
    for (int f = 0; f < s_.d_head; f += W) {
      largest = larger(largest, larger(features(f), -features(f))), poison += features(f);
    }
    const float scale = most(max_of(largest) / kLargestQuery, 1e-30f), inverse = 1 / scale;
    for (int f = 0; f < s_.d_head; f += W) {
      const I rounded = nearest(features(f) * inverse);
      store(out + f, low_bytes(rounded));
      sum += to_float(rounded);
    }
    return {scale + 0 * sum_of(poison), kKeyOffset * sum_of(sum)};
  }

  // Columns [low, high) of a matrix whose strips form a ring. `out` is where column `low` goes.
  template <int rows_at_most = kMost, class Plan>
  void against(const char* matrix, int low, int high, int ring, Rows out, int part, int parts,
               Plan ahead) const {
    Tile t{reinterpret_cast<const char*>(narrows(format) ? narrowed_ : query(0)),
           4 * (narrows(format) ? head_stride_ : at_.queries.stride),
           nullptr,
           kStrip * column_bytes(kKeys),
           lines_of(kKeys, s_.d_head),
           nullptr,
           out.stride,
           false};
    const int first_strip = low / kStrip, strips = ceil_div(high, kStrip) - first_strip;
    const int begin = first_strip + strips * part / parts,
              end = first_strip + strips * (part + 1) / parts;
    for (int strip = begin, place = begin % ring; strip < end;
         ++strip, place = place + 1 < ring ? place + 1 : 0) {
      const int from = most(low, strip * kStrip);
      t.b = matrix + place * (t.lines * t.b_stride) + from % kStrip * column_bytes(kKeys);
      t.c = out.data + (from - low);
      sweep<kKeys, rows_at_most>(t, queries_.count, {0, least(high, (strip + 1) * kStrip) - from},
                                 ahead);
    }
  }

  // What is known of each key besides its score, in the same order as the scores.
  void line_up_keys() {
    if (kScaled) {
      each_run([&](int done, int slot, int run) {
        for (int j = 0; j < run; j += W) {
          store(key_scales_ + done + j, load<F>(at_.keys.scales + slot + j));
          store(value_scales_ + done + j, load<F>(at_.values.scales + slot + j));
        }
      });
    }
    for (int time = low_; at_.type_key && time < high_; ++time) {
      const int i = time - at_.start;
      types_[time - low_] = at_.types && i >= 0 && i < at_.length ? float(at_.types[i]) : 0;
    }
  }

  int last_column() const { return least(end_column_, s_.distances) - 1; }

  void complete_terms(int i) {
    float* const terms = terms_ + i * term_stride_;
    const float *scales = at_.positions.scales, *bias = at_.position_bias;
    const Quantization own = rounded_[i];
    for (int c = first_column_, end = end_column_; c < end; c += W) {
      const F term = load<F>(terms + c);
      store(terms + c,
            kScaled ? fma(term - own.zero, load<F>(scales + c) * own.scale, load<F>(bias + c))
                    : term + load<F>(bias + c));
    }
    // Beyond the clamp, a load finds the last term over and over.
    const F before = splat(terms[first_column_]), after = splat(terms[last_column()]);
    store(terms + first_column_ - W, before), store(terms + last_column(), after);
  }

  // Adds the terms to one query's scores, hides the keys that it may not see, and gives the peak.
  template <bool typed>
  float complete_scores(int i) {
    float* const scores = scores_ + i * score_stride_;
    const float *terms = terms_ + i * term_stride_, *types = types_, *scales = key_scales_;
    const int time = at_.start + queries_.first + i, count = high_ - low_;
    const int from = oldest(time) - low_, to = newest(time) - low_, shift = s_.clamp - time + low_;
    const int lowest = first_column_ - W, highest = last_column();
    const Quantization own = rounded_[i];
    const float own_type = typed ? types[time - low_] : 0;
    const F differing = splat(typed ? type_term(i) : 0);
    F best = splat(-kInfinity);
    auto complete = [&](int j, bool edge) __attribute__((always_inline)) {
      const F term = load<F>(terms + least(most(j + shift, lowest), highest));
      F score = load<F>(scores + j);
      score = kScaled ? fma(score - own.zero, load<F>(scales + j) * own.scale, term) : score + term;
      if (typed) score += load<F>(types + j) != own_type ? differing : F{};
      if (edge)
        score = (U)(lanes() + (j - from)) <= uint32_t(to - from) ? score : splat(-kInfinity);
      store(scores + j, score);
      best = larger(score, best);
    };
    int j = 0;
    for (; j < from; j += W) complete(j, true);
    for (; j + W <= to; j += W) complete(j, false);
    for (; j < count; j += W) complete(j, true);
    return max_of(best);
  }

  float type_term(int i) const {
    float term = at_.type_key[s_.d_head];
    for (int f = 0; f < s_.d_head; ++f) term += query(i)[f] * at_.type_key[f];
    return term;
  }

  // Turns scores into weights, in place and as their product reads them. Gives that product's
  // factor.
  float weigh(int i, float peak) {
    float* const scores = scores_ + i * score_stride_;
    char* const narrowed = reinterpret_cast<char*>(scores);
    const float* scales = value_scales_;
    const int count = high_ - low_;
    F total{}, largest{}, scaled_total{};
    for (int j = 0; j < count; j += W) {
      const F gap = load<F>(scores + j) - peak;
      F weight = narrows(format) ? rough_power_of_two(gap * 1.44269504f) : exponential(gap);
      total += weight;
      if (kScaled) {
        weight *= load<F>(scales + j);
        largest = larger(largest, weight), scaled_total += weight;
      }
      if (narrows(format) && !kScaled) {
        store(narrowed + 2 * j, to_bfloat16(weight));
      } else {
        store(scores + j, weight);
      }
    }
    const float scale =
        kScaled ? narrow_to_int16(scores, count, max_of(largest), sum_of(scaled_total)) : 1;
    return scale / sum_of(total);
  }

  const Attention& at_;
  const AttentionShape& s_;
  const Span queries_;
  const ptrdiff_t score_stride_, term_stride_, head_stride_;
  float *const scores_, *const terms_, *const mixed_, *const narrowed_;
  float *const types_, *const key_scales_, *const value_scales_;
  int low_, high_;                 // the keys' times
  int first_column_, end_column_;  // of the position table
  Quantization rounded_[kMost];    // of each query's products
};

void attend_in_place(const Attention& at, Span queries, float* scratch) {
  const AttentionShape& s = *at.shape;
  if (at.next_memory && at.keys.scales) prefetch(at.keys.scales, at.next_memory, 8 * s.ring);
  if (at.next_positions) {
    if (at.positions.scales) prefetch(at.positions.scales, at.next_positions, 4 * s.distances);
    prefetch(at.position_bias, 4 * round_up(s.distances, kLane), 4 * s.distances);
  }
  in_format(s.format, [&](auto tag) {
    using Block = Queries<decltype(tag)::value>;
    const int at_once = least(Block::kMost, sweep_rows(decltype(tag)::value, queries.count));
    const int blocks = ceil_div(queries.count, at_once);
    for (int i = 0, done = 0; i < blocks; ++i) {
      const int count = ceil_div(queries.count - done, blocks - i);
      const Ahead memory{at.next_memory, i, blocks, s.non_temporal && queries.count == 1},
          table{at.next_positions, i, blocks, memory.non_temporal};
      Block block(at, {queries.first + done, count}, scratch);
      if (blocks == 1) block.prefetch_keys();
      block.score(0, 1, memory, table, scratch);
      if (blocks == 1) block.prefetch_values();
      block.mix({0, round_up(s.d_head, kLane)}, memory);
      done += count;
    }
  });
}

void score_part(const Attention& at, int part, int parts, float* shared, float* scratch) {
  in_format(at.shape->format, [&](auto tag) {
    Queries<decltype(tag)::value>(at, {0, 1}, scratch).score(part, parts, {}, {}, shared);
  });
}

void mix_part(const Attention& at, Span features, const float* shared, float* scratch) {
  in_format(at.shape->format, [&](auto tag) {
    Queries<decltype(tag)::value> lone(at, {0, 1}, scratch);
    lone.take_scores(shared);
    lone.mix(features, Ahead{});
  });
}

}  // namespace
}  // namespace txl
