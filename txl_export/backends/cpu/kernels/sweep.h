// A few rows times some columns, on the matrix unit or the vector registers.
#pragma once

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

// Up to M rows. The vector tile sums bf16 in another order than the matrix unit, so it gets none.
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

}  // namespace
}  // namespace txl
