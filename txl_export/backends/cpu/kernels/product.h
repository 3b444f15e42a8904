// Rows times a packed matrix, with scale, bias, activation and residual applied as a tile is
// stored.
#pragma once

#include "rowwise.h"
#include "tile.h"
#ifdef TXL_AMX
#include "amx_formats.h"
#endif

namespace txl {
namespace {

#ifdef TXL_AMX
constexpr bool has_matrix_unit(Format f) { return narrows(f); }
#else
constexpr bool has_matrix_unit(Format) { return false; }
void save_shapes(RegisterShapes&) {}
void restore_shapes(const RegisterShapes&) {}
#endif

// The most rows in one sweep, out of `all`. On integers, two vector tiles beat the matrix unit.
constexpr int sweep_rows(Format f, int all = INT32_MAX) {
  if (!has_matrix_unit(f) || (sums_integers(f) && all <= 2 * tile_rows(f))) return tile_rows(f);
  return f == Format::kScaledInt8 ? 16 : 32;
}

// Up to M rows times some columns, on the matrix unit or the vector registers. The vector tile sums
// bf16 in another order than the matrix unit, so it gets none.
template <Format format, int M = sweep_rows(format), class Plan>
TXL_INLINE void sweep(const Tile& t, int rows, Span columns, Plan ahead) {
  constexpr int kOnVectors = least(M, tile_rows(format));
#ifdef TXL_AMX
  if constexpr (format == Format::kBfloat16) return sweep_on_amx<format>(t, rows, columns, ahead);
  if constexpr (M > kOnVectors) {
    if (rows > kOnVectors) return sweep_on_amx<format>(t, rows, columns, ahead);
  }
#endif
  sweep_on_vectors<format, kOnVectors>(t, rows, columns, ahead);
}

// Each token has its own range, so that it depends on no neighbour.
Quantization quantize(const float* x, int width, char* out) {
  F low{}, high{}, poison{};
  for (int i = 0; i < width; i += W) {
    F v = load<F>(x + i);
    low = smaller(low, v), high = larger(high, v), poison += v;
  }
  float lowest = -max_of(-low), scale = most((max_of(high) - lowest) / 255, 1e-30f);
  float zero = (kLowestActivation - lowest / scale + kRounder) - kRounder;
  F inverse = splat(1 / scale), top = splat(kLowestActivation + 255.0f);
  for (int i = 0; i < width; i += W) {
    store(out + i, low_bytes(nearest(smaller(top, fma(load<F>(x + i), inverse, splat(zero))))));
  }
  return {scale + 0 * sum_of(poison), zero};
}

void narrow_to_bfloat16(const float* x, int width, char* out) {
  for (int i = 0; i < width; i += W) store(out + 2 * i, to_bfloat16(load<F>(x + i)));
}

void narrow(const Operand& operand, int row, int width, Format format) {
  const float* x = operand.floats.data + row * operand.floats.stride;
  char* out = operand.narrowed + row * operand.narrowed_stride;
  if (is_quantized(format)) {
    operand.quantization[row] = quantize(x, round_up(width, kLane), out);
  } else if (narrows(format)) {
    narrow_to_bfloat16(x, width, out);
  }
}

template <Activation activation>
void finish(const Product& p, const float* sums, Span rows, Span columns) {
  const Matrix& m = *p.matrix;
  const ptrdiff_t stride = p.out.stride;
  const Quantization* quantization = m.sums ? p.in.quantization + rows.first : nullptr;
  const bool residual = p.residual;
  for (int n = 0; n < columns.count; n += W) {
    const int column = columns.first + n;
    const F bias = m.bias ? load<F>(m.bias + column) : F{};
    const F scale = m.scales ? load<F>(m.scales + column) : splat(1 / kNibbleScale);
    const F offset = m.sums ? -load<F>(m.sums + column) : F{};
    float* out = p.out.data + rows.first * stride + column;
    for (int row = 0; row < rows.count; ++row, out += stride) {
      F y = load<F>(sums + row * kStrip + column % kStrip);
      if (quantization) {
        y = fma(splat(quantization[row].zero), offset, y * scale);
        y = fma(y, splat(quantization[row].scale), bias);
      } else {
        y += bias;
      }
      y = activate<activation>(y);
      store(out, residual ? y + load<F>(out) : y);
    }
  }
}

// From 32 rows, widening 16-bit floats once costs less than widening them in every tile.
constexpr bool widens(Format f, int rows) {
  return rows >= 32 && f != Format::kFloat32 && !narrows(f);
}

template <Format stored>
void widen(const char* in, int rows, int columns, float* out) {
  for (int row = 0; row < rows; ++row, out += columns) {
    const char* line = in + row / depth_of(stored) * columns * column_bytes(stored);
    for (int i = 0; i < columns; i += W) {
      store(out + i, Dot<stored>::weights(line + i * column_bytes(stored), row % depth_of(stored)));
    }
  }
}

// The strip is in the `stored` format. If that isn't the tiles', a chunk at a time is widened.
template <Format format, Format stored = format>
void multiply_as(const Product& p, Span rows, Span columns, const char* next) {
  static constexpr decltype(&finish<Activation::kNone>) kFinishes[] = {
      finish<Activation::kNone>, finish<Activation::kRelu>, finish<Activation::kGelu>,
      finish<Activation::kGeluTanh>, finish<Activation::kTanh>};
  constexpr bool kWidens = stored != format;
  // A chunk of the strip, and the next one, stay in the L2 cache while the rows pass over it.
  // A widened one is shorter, because it lies on the stack.
  constexpr int kChunk = kWidens ? 128 : format == Format::kInt4 ? 9 * 64 : 512;
  constexpr ptrdiff_t kLine = kStrip * (kWidens ? 2 : column_bytes(stored));
  alignas(64) float sums[kMostProductRows * kStrip], widened[kWidens ? kChunk * kStrip : 1];

  const int lines = lines_of(format, p.matrix->rows),
            tiles = ceil_div(rows.count, sweep_rows(format, rows.count));
  const char* strip = p.matrix->data + columns.first / kStrip * strip_bytes(stored, p.matrix->rows);
  const char* a = narrows(format) ? p.in.narrowed : reinterpret_cast<char*>(p.in.floats.data);
  const ptrdiff_t a_stride = narrows(format) ? p.in.narrowed_stride : 4 * p.in.floats.stride;
  for (int line = 0; line < lines; line += kChunk) {
    const bool last = line + kChunk >= lines;
    const char* b = strip + line * kLine;
    const char* const after = last ? next : b + kChunk * kLine;
    if constexpr (kWidens) {
      widen<stored>(b, least(kChunk, lines - line), kStrip, widened);
      b = reinterpret_cast<char*>(widened);
    }
    const ptrdiff_t distance = after ? intptr_t(after) - intptr_t(b) : 0;
    for (int i = 0, row = 0; i < tiles; ++i) {
      const int count = ceil_div(rows.count - row, tiles - i);
      float* c = sums + (lines > kChunk ? row * kStrip : 0);
      Tile t{a + (rows.first + row) * a_stride + activation_bytes<format>(line),
             a_stride,
             b,
             kStrip * column_bytes(format),
             least(kChunk, lines - line),
             c,
             kStrip,
             line > 0};
      const Ahead ahead{distance, i, tiles, p.non_temporal};
      sweep<format>(t, count, {columns.first % kStrip, columns.count}, ahead);
      if (last) kFinishes[int(p.activation)](p, c, {rows.first + row, count}, columns);
      row += count;
    }
  }
}

void multiply(const Product& p, Span rows, Span columns, const char* next) {
  static constexpr decltype(&multiply) kByFormat[] = {
      multiply_as<Format::kFloat32>, multiply_as<Format::kFloat16>, multiply_as<Format::kBfloat16>,
      multiply_as<Format::kInt8>, multiply_as<Format::kInt4>};
  static constexpr decltype(&multiply) kWidened[] = {
      nullptr, multiply_as<Format::kFloat32, Format::kFloat16>,
      multiply_as<Format::kFloat32, Format::kBfloat16>};
  const Format format = p.matrix->format;
  (widens(format, rows.count) ? kWidened : kByFormat)[int(format)](p, rows, columns, next);
}

}  // namespace
}  // namespace txl
