// Intel's matrix unit, on 32-bit sums. Sixteen lines of a strip are one of its operands as they
// lie.
//
// It is written in assembly because GCC's intrinsics don't tell the compiler what they read.
#pragma once

#include "tile.h"

namespace txl {
namespace {

constexpr int kAmxRows = 16, kAmxLines = 16;

TXL_INLINE __m512i current_shapes() {
  __m512i found;
  __asm__ volatile("sttilecfg %0" : "=m"(found));
  return found;
}

TXL_INLINE void set_shapes(__m512i wanted) {
  if (_mm512_cmpneq_epi64_mask(current_shapes(), wanted))
    __asm__ volatile("ldtilecfg %0" ::"m"(wanted));
}

void save_shapes(RegisterShapes& shapes) { store(&shapes, current_shapes()); }
void restore_shapes(const RegisterShapes& shapes) { set_shapes(load<__m512i>(&shapes)); }

// Registers 0 to 3 hold sums, 4 and 5 rows of a, and 6 and 7 lines of b. They get the exact shape
// of the work, so nothing past an operand is touched.
TXL_INLINE void shape_registers(int rows, int lines) {
  const uint64_t top = least(rows, kAmxRows), rest = rows > kAmxRows ? rows - kAmxRows : top;
  const uint64_t k = lines, whole = 0x0040'0040'0040'0040;
  const uint64_t widths = 4 * k * 0x1'0001 | whole << 32;
  const uint64_t heights = top * 0x01'0000'0101 | rest * 0x0100'0101'0000 | k * 0x0101 << 48;
  set_shapes(_mm512_set_epi64(0, heights, 0, 0, widths, whole, 0, 1));
}

template <int r>
TXL_INLINE void load_register(const void* from, ptrdiff_t stride) {
  __asm__ volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(r) : "memory");
}
template <int r>
TXL_INLINE void store_register(void* to, ptrdiff_t stride) {
  __asm__ volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(r) : "memory");
}
template <int r>
TXL_INLINE void zero_register() {
  __asm__ volatile("tilezero %%tmm%c0" ::"i"(r));
}

template <Format format, int c, int a, int b>
TXL_INLINE void dot_registers() {
#define TXL_DOT(name) \
  __asm__ volatile(name " %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(c), "i"(a), "i"(b))
  if constexpr (format == Format::kBfloat16) TXL_DOT("tdpbf16ps");
  if constexpr (format == Format::kInt8) TXL_DOT("tdpbusd");
  if constexpr (format == Format::kByteKeys) TXL_DOT("tdpbsud");
#undef TXL_DOT
}

template <class Work>
TXL_INLINE void each_of_four(Work work) {
  work(Tag<0>{}), work(Tag<1>{}), work(Tag<2>{}), work(Tag<3>{});
}

// M by `count` registers of sums, in steps of `lines` lines: two by two, or one by four.
template <Format format, int M, class P>
TXL_INLINE void amx_tile(const Tile& t, int column, int count, int lines, P& prefetcher) {
  constexpr int N = 4 / M;
  const char *a = t.a, *b = t.b + 4 * column;
  auto sums = [&](int r) { return t.c + r / N * kAmxRows * t.c_stride + column + r % N * kLane; };
  each_of_four([&](auto index) __attribute__((always_inline)) {
    constexpr int r = decltype(index)::value;
    if (r % N < count)
      t.accumulate ? load_register<r>(sums(r), 4 * t.c_stride) : zero_register<r>();
  });
  for (int line = 0; line < t.lines; line += lines, a += 4 * lines, b += lines * t.b_stride) {
    load_register<4>(a, t.a_stride);
    each_of_four([&](auto index) __attribute__((always_inline)) {
      constexpr int n = decltype(index)::value, r = 6 + n % 2;
      if constexpr (n < N) {
        for (int i = 0; i < ceil_div(lines, N); ++i) prefetcher.step();
        if (n >= count) return;
        load_register<r>(b + 4 * n * kLane, t.b_stride);
        dot_registers<format, n, 4, r>();
        if constexpr (M == 2) {
          if (n == 0) load_register<5>(a + kAmxRows * t.a_stride, t.a_stride);
          dot_registers<format, N + n, 5, r>();
        }
      }
    });
  }
  each_of_four([&](auto index) __attribute__((always_inline)) {
    constexpr int r = decltype(index)::value;
    if (r % N < count) store_register<r>(sums(r), 4 * t.c_stride);
  });
}

// The columns in one pass.
constexpr int amx_width(int rows) { return rows > kAmxRows ? 2 * kLane : 4 * kLane; }

// Reshaping the registers takes as long as a dozen products, so equal steps are worth finding.
TXL_INLINE int lines_in_step(unsigned lines) {
  if (lines <= kAmxLines) return lines;
  TXL_UNROLL for (unsigned step = kAmxLines; step >= 7; --step) {
    if (lines % step == 0) return step;
  }
  return kAmxLines;
}

// Up to 32 rows. Integer sums stay integers. The prefetcher steps for each line of each pass.
template <Format format, class P>
TXL_INLINE void amx_product(Tile t, int rows, Span columns, P& prefetcher) {
  for (int left = t.lines; left; left -= t.lines, t.accumulate = true) {
    const int lines = lines_in_step(left), end = columns.first + columns.count;
    t.lines = left / lines * lines;
    shape_registers(rows, lines);
    for (int c = columns.first; c < end; c += amx_width(rows)) {
      rows > kAmxRows ? amx_tile<format, 2>(t, c, (end - c) / kLane, lines, prefetcher)
                      : amx_tile<format, 1>(t, c, (end - c) / kLane, lines, prefetcher);
    }
    t.a += 4 * t.lines, t.b += t.lines * t.b_stride;
  }
}

}  // namespace
}  // namespace txl
