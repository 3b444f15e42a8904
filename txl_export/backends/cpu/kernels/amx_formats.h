// Each format's product on the matrix unit. Integers give the vector tile's results, bit for bit.
#pragma once

#include "amx.h"

namespace txl {
namespace {

struct NoPrefetcher {
  TXL_INLINE void step() {}
};

// Sums of one strip, as integers.
struct alignas(64) StripSums {
  float* data() { return reinterpret_cast<float*>(values); }
  I at(int row, int column) const { return load<I>(values + row * kStrip + column); }

  int32_t values[2 * kAmxRows * kStrip];
};

// c (+)= sums(row, column) * scales[column], where no scales are ones.
template <class Sums>
TXL_INLINE void write_sums(const Tile& t, int rows, Span columns, bool accumulate,
                           const char* scales, Sums sums) {
  const ptrdiff_t stride = t.c_stride;
  for (int n = 0; n < columns.count; n += W) {
    const F scale = scales ? load<F>(scales + 4 * (columns.first + n)) : splat(1.0f);
    float* c = t.c + columns.first + n;
    _Pragma("GCC unroll 4") for (int row = 0; row < rows; ++row, c += stride) {
      const F sum = to_float(sums(row, n));
      store(c, accumulate ? fma(sum, scale, load<F>(c)) : scales ? sum * scale : sum);
    }
  }
}

template <Format format, class P>
TXL_INLINE void amx_bytes(const Tile& t, int rows, Span columns, P prefetcher) {
  StripSums sums;
  amx_product<format>(
      {t.a, t.a_stride, t.b + 4 * columns.first, t.b_stride, t.lines, sums.data(), kStrip, false},
      rows, {0, columns.count}, prefetcher);
  write_sums(t, rows, columns, t.accumulate, nullptr, [&](int m, int n) { return sums.at(m, n); });
}

// Three blocks are in flight: one is widened to bytes, one multiplied, and one scaled.
template <class P>
TXL_INLINE void amx_nibbles(const Tile& t, int rows, Span columns, P prefetcher) {
  alignas(64) char bytes[2][kAmxLines][4 * kStrip];
  StripSums sums[2];
  NoPrefetcher none;
  const int blocks = t.lines / 9;
  auto line = [&](int block, int index) { return t.b + (9 * block + index) * t.b_stride; };
  for (int i = 0; i < blocks + 2; ++i) {
    for (int k = 0; i < blocks && k < 9; ++k) {
      prefetcher.step();
      for (int n = 0; k < 8 && n < columns.count; n += W) {
        const I pairs = load<I>(line(i, k) + 4 * (columns.first + n));
        store(bytes[i % 2][2 * k] + 4 * n, low_nibbles(pairs));
        store(bytes[i % 2][2 * k + 1] + 4 * n, high_nibbles(pairs));
      }
    }
    if (const int block = i - 1; block >= 0 && block < blocks) {
      amx_product<Format::kInt8>({t.a + block * kInt4Block, t.a_stride, bytes[block % 2][0],
                                  4 * kStrip, kAmxLines, sums[block % 2].data(), kStrip, false},
                                 rows, {0, columns.count}, none);
    }
    if (const int block = i - 2; block >= 0) {
      write_sums(t, rows, columns, t.accumulate || block, line(block, 8),
                 [&](int m, int n) { return sums[block % 2].at(m, n); });
    }
  }
}

// The unit has no 16-bit integers, so each of up to 16 rows becomes two: its low bytes and its high
// ones. Lines of two slots are joined into lines of four.
template <class P>
TXL_INLINE void amx_halves(const Tile& t, int rows, Span columns, P prefetcher) {
  constexpr int kSlots = 256, kSlotsInStep = 4 * kAmxLines;
  alignas(64) char a[2 * kAmxRows][kSlots], b[kSlots / 4][4 * kStrip];
  StripSums sums;
  NoPrefetcher none;
  for (int done = 0; done < 2 * t.lines; done += kSlots) {
    const int slots = least(kSlots, 2 * t.lines - done), padded = round_up(slots, kSlotsInStep);
    for (int row = 0; row < rows; ++row) {
      const char* weights = t.a + row * t.a_stride + 2 * done;
      for (int j = 0; j < padded; j += 32) {
        const __mmask32 present = j + 32 <= slots ? ~0u : j < slots ? 0xffff : 0;
        const __m512i halves = _mm512_maskz_loadu_epi16(present, weights + 2 * j);
        store(a[row] + j, _mm512_cvtepi16_epi8(halves));
        store(a[rows + row] + j, _mm512_cvtepi16_epi8(_mm512_srli_epi16(halves, 8)));
      }
    }
    const char* from = t.b + done / 2 * t.b_stride + 2 * columns.first;
    for (int k = 0; k < slots / 4; ++k, from += 2 * t.b_stride) {
      prefetcher.step(), prefetcher.step();
      auto widened = [](const char* p) { return (U)_mm512_cvtepu16_epi32(load<__m256i>(p)); };
      for (int n = 0; n < columns.count; n += W) {
        store(b[k] + 4 * n, widened(from + 2 * n) | widened(from + t.b_stride + 2 * n) << 16);
      }
    }
    amx_product<Format::kInt8>(
        {a[0], kSlots, b[0], 4 * kStrip, padded / 4, sums.data(), kStrip, done > 0}, 2 * rows,
        {0, columns.count}, none);
  }
  write_sums(t, rows, columns, t.accumulate, nullptr,
             [&](int m, int n) { return (I)((U)sums.at(m, n) + ((U)sums.at(rows + m, n) << 8)); });
}

// For one row, the vector registers are quicker. This sums in the order that Intel specifies for
// the unit: a step's even products, its odd ones, those two, and then the total. The unit
// also drops subnormals, which shows only in a sum below 1e-30.
template <int N, class P>
TXL_INLINE void bfloat16_row(const Tile& t, int column, P& prefetcher) {
  const char *a = t.a, *b = t.b + 4 * column;
  F sums[N];
  TXL_UNROLL for (int n = 0; n < N; ++n) sums[n] =
      t.accumulate ? load<F>(t.c + column + n * W) : F{};
  const int step = lines_in_step(t.lines);
  for (int left = t.lines; left > 0; left -= step) {
    F even[N] = {}, odd[N] = {};
    _Pragma("GCC unroll 1") for (int k = least(left, step); k; --k, a += 4, b += t.b_stride) {
      prefetcher.step();
      const U x = (U)splat(load<int32_t>(a));
      TXL_UNROLL for (int n = 0; n < N; ++n) {
        const U pairs = load<U>(b + 4 * n * W);
        even[n] = fma((F)(x << 16), (F)(pairs << 16), even[n]);
        odd[n] = fma((F)(x & 0xffff0000), (F)(pairs & 0xffff0000), odd[n]);
      }
    }
    TXL_UNROLL for (int n = 0; n < N; ++n) sums[n] += even[n] + odd[n];
  }
  TXL_UNROLL for (int n = 0; n < N; ++n) store(t.c + column + n * W, sums[n]);
}

template <class P>
TXL_INLINE void amx_bfloat16(const Tile& t, int rows, Span columns, P prefetcher) {
  if (rows > 1) return amx_product<Format::kBfloat16>(t, rows, columns, prefetcher);
  for (int c = columns.first, end = c + columns.count; c < end; c += kStrip) {
    each_of_four([&](auto index) __attribute__((always_inline)) {
      constexpr int N = decltype(index)::value + 1;
      if (least(end - c, kStrip) == N * W) bfloat16_row<N>(t, c, prefetcher);
    });
  }
}

// A region that several passes read can't be prefetched just ahead of its reading.
TXL_INLINE Prefetcher amx_prefetcher(const Tile& t, int passes, Ahead ahead) {
  return prefetcher_for(t, 0, 1, {ahead.distance, ahead.part * passes, ahead.parts * passes});
}
TXL_INLINE ListPrefetcher amx_prefetcher(const Tile& t, int passes, ReadAhead* list) {
  return prefetcher_for(t, 0, passes, list);
}

template <Format format, class Plan>
__attribute__((noinline)) void sweep_on_amx(const Tile& t, int rows, Span columns, Plan ahead) {
  const int passes = ceil_div(columns.count, amx_width(rows));
  if constexpr (format == Format::kBfloat16) {
    amx_bfloat16(t, rows, columns, amx_prefetcher(t, passes, ahead));
  } else if constexpr (format == Format::kInt4) {
    amx_nibbles(t, rows, columns, amx_prefetcher(t, 1, ahead));
  } else if constexpr (format == Format::kScaledInt8) {
    for (int pass = 0; pass < passes; ++pass) {
      const Span strip{columns.first + pass * kStrip, least(kStrip, columns.count - pass * kStrip)};
      amx_halves(t, rows, strip, prefetcher_for(t, pass, passes, ahead));
    }
  } else {
    amx_bytes<format>(t, rows, columns, amx_prefetcher(t, passes, ahead));
  }
}

}  // namespace
}  // namespace txl
