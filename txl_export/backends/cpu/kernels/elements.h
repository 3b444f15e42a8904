// Reads single elements out of packed matrices: for embeddings, and for saving a memory.
#pragma once

#include <math.h>
#include <string.h>

#include "kernels.h"

namespace txl {

// Before any scale. Not for int4.
static inline __attribute__((always_inline)) float element(Format format, const char* strip,
                                                           ptrdiff_t line_bytes, unsigned row,
                                                           unsigned column) {
  const unsigned depth = depth_of(format), size = column_bytes(format) / depth;
  const char* at = strip + row / depth * line_bytes + (column * depth + row % depth) * size;
  if (format == Format::kByteKeys) return static_cast<uint8_t>(*at) - 128;
  if (size == 1) return static_cast<int8_t>(*at);
  uint32_t bits = 0;
  memcpy(&bits, at, size);
  if (size == 2) bits <<= 16;
  const bool half = format == Format::kFloat16;
  if (half && (bits & 0x7c000000) == 0x7c000000) return NAN;
  if (half) bits = (bits & 0x80000000) | (bits & 0x7fffffff) >> 3;
  float value;
  memcpy(&value, &bits, 4);
  return half ? value * 0x1p112f : value;
}

static inline void read_column(const Matrix& m, int column, float scale, float* out) {
  const char* strip = m.data + column / kStrip * strip_bytes(m.format, m.rows);
  if (m.scales) scale *= m.scales[column];
  auto read = [&](auto tag) {
    constexpr Format format = decltype(tag)::value;
    for (int row = 0; row < m.rows; ++row) {
      out[row] =
          scale * element(format, strip, kStrip * column_bytes(format), row, column % kStrip);
    }
  };
  m.format == Format::kInt8 ? read(Tag<Format::kInt8>{}) : in_format(m.format, read);
}

}  // namespace txl
