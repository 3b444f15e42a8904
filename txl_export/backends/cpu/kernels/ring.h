// Writes keys and values into a ring, in the memory's format.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace txl {
namespace {

// A head's floats in the memory's format, side by side, and their scale. Bytes get `offset`.
float encode(const AttentionShape& s, const float* source, float* padded, char* out,
             int offset = 0) {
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
    store(out + i, low_bytes(nearest(load<F>(source + i) * (1 / scale)) + offset));
  }
  return scale + 0 * sum_of(poison);
}

template <class Word>
TXL_INLINE void scatter(const char* words, int count, char* out, ptrdiff_t stride) {
  for (int i = 0; i < count; ++i) store(out + i * stride, load<Word>(words + i * sizeof(Word)));
}

void put_key(const AttentionShape& s, Keys keys, int column, const float* key, float* scratch) {
  char* words = reinterpret_cast<char*>(scratch + round_up(s.d_head, kLane));
  const float scale = encode(s, key, scratch, words, 128);
  if (keys.scales) keys.scales[column] = scale;
  const int size = column_bytes(key_format(s.format)),
            lines = lines_of(key_format(s.format), s.d_head);
  char* out = keys.data + column / kStrip * key_strip_bytes(s) + column % kStrip * size;
  if (size == 4) scatter<uint32_t>(words, lines, out, 4 * kStrip);
  if (size == 2) scatter<uint16_t>(words, lines, out, 2 * kStrip);
}

void put_value(const AttentionShape& s, Values values, int slot, const float* value,
               float* scratch) {
  const int width = round_up(s.d_head, kLane);
  char *words = reinterpret_cast<char*>(scratch + width),
       *out = values.data + slot / depth_of(s.format) * value_line(s);
  const float scale = encode(s, value, scratch, depth_of(s.format) == 1 ? out : words);
  if (values.scales) values.scales[slot] = scale;
  if (depth_of(s.format) == 1) return;
  // Two slots share a line.
  for (int i = 0; i < width; i += W) {
    if (s.format == Format::kBfloat16) {
      U own = __builtin_convertvector(load<Halves>(words + 2 * i), U), old = load<U>(out + 4 * i);
      store(out + 4 * i, slot % 2 ? (old & 0xffff) | own << 16 : (old & 0xffff0000) | own);
    } else {
      Halves own = __builtin_convertvector(load<Quarters>(words + i), Halves) & 0xff,
             old = load<Halves>(out + 2 * i);
      store(out + 2 * i, slot % 2 ? (old & 0xff) | own << 8 : (old & 0xff00) | own);
    }
  }
}

// These slots hold tokens that have left the memory, so nothing that is still read changes.
void remember(const Attention& at, float* scratch) {
  for (int i = 0; i < at.length; ++i) {
    const float* key = at.queries.data + i * at.queries.stride + at.width;
    const int slot = (at.start + i) % at.shape->ring;
    put_key(*at.shape, at.keys, slot, key, scratch);
    put_value(*at.shape, at.values, slot, key + at.width, scratch);
  }
}

}  // namespace
}  // namespace txl
