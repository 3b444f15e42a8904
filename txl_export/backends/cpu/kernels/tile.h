// The one register tile behind every product. Only the dot instruction differs between formats.
//
// Each output is summed in the same order whatever the tile's shape, so a stream's results don't
// depend on its neighbours in a batch, or on the number of threads.
#pragma once

#include "dots.h"
#include "read_ahead.h"

namespace txl {
namespace {

// c (+)= a * b, over `lines` lines of b.
struct Tile {
  const char* a;
  ptrdiff_t a_stride;
  const char* b;
  ptrdiff_t b_stride;
  int lines;
  float* c;
  ptrdiff_t c_stride;
  bool accumulate;
};

// While one region of b is used `parts` times, each use prefetches its share of the region that
// lies `distance` bytes on. Reading then overlaps the arithmetic.
struct Ahead {
  ptrdiff_t distance;
  int part, parts;
  bool non_temporal = false;  // for a lone row; see `prefers_non_temporal`
};

// A region that is used only once is prefetched just ahead of its own reading instead.
constexpr int kStreamingDistance = 4096;

// For the start of a streamed region, which nothing before it covers.
TXL_INLINE void prefetch(const void* start, ptrdiff_t distance = 0,
                         int bytes = kStreamingDistance) {
  for (int i = 0; i < bytes; i += 64) prefetch_line(uintptr_t(start) + distance + i);
}

// On 256-bit vectors a line is so little work that looping and prefetching show. There, lines go
// in runs.
constexpr int kRunLines = 4;

// An address, not a pointer: it may lie outside any object.
struct Prefetcher {
  uintptr_t at, stride;
  bool non_temporal;

  TXL_INLINE void step() {
    prefetch_line(at, non_temporal);
    if (stride > 64) prefetch_line(at + 64, non_temporal);
    if (stride > 128) prefetch_line(at + 128, non_temporal), prefetch_line(at + 192, non_temporal);
    at += stride;
  }

  TXL_INLINE bool once_covers_a_run() const { return kRunLines * stride <= 64; }
  TXL_INLINE void step_once_for_a_run() { prefetch_line(at), at += kRunLines * stride; }
};

TXL_INLINE Prefetcher prefetcher_for(const Tile& t, int pass, int passes, Ahead ahead) {
  if (ahead.parts == 1) ahead.distance = kStreamingDistance;
  const uintptr_t stride = ahead.distance ? ceil_div(int(t.b_stride), ahead.parts * passes) : 0;
  return {uintptr_t(t.b) + ahead.distance + stride * t.lines * (ahead.part * passes + pass), stride,
          ahead.non_temporal};
}

struct ListPrefetcher {
  ReadAhead* list;
  int stride;

  TXL_INLINE void step() { list->step(stride); }
};

TXL_INLINE ListPrefetcher prefetcher_for(const Tile& t, int, int passes, ReadAhead* list) {
  return {list, least(int(t.b_stride) / passes, ReadAhead::kMostStep)};
}

#define TXL_EACH_SUM \
  TXL_UNROLL         \
  for (int m = 0; m < M; ++m) TXL_UNROLL for (int n = 0; n < N; ++n)

template <Format format, class D = Dot<format>, int M, int N>
TXL_INLINE void add_line(typename D::Sum (&sums)[M][N], const char*& a, ptrdiff_t a_stride,
                         const char* b) {
  TXL_UNROLL for (int step = 0; step < D::kSteps; ++step, a += 4) {
    decltype(D::weights(b, 0)) weights[N];
    TXL_UNROLL for (int n = 0; n < N; ++n) {
      weights[n] = D::weights(b + n * W * column_bytes(format), step);
    }
    TXL_UNROLL for (int m = 0; m < M; ++m) {
      auto x = D::activation(a + m * a_stride);
      TXL_UNROLL for (int n = 0; n < N; ++n) sums[m][n] = D::add(sums[m][n], x, weights[n]);
    }
  }
}

template <Format format, int M, int N, class P>
TXL_INLINE void add_lines(typename Dot<format>::Sum (&sums)[M][N], const Tile& t, const char*& a,
                          const char*& b, int lines, P& prefetcher) {
  const ptrdiff_t a_stride = t.a_stride, b_stride = t.b_stride;
  if constexpr (W == 8 && M >= 4 && __is_same(P, Prefetcher) && format != Format::kInt4) {
    if (prefetcher.once_covers_a_run()) {
      _Pragma("GCC unroll 1") for (; lines >= kRunLines; lines -= kRunLines) {
        prefetcher.step_once_for_a_run();
        TXL_UNROLL for (int i = 0; i < kRunLines; ++i, b += b_stride) {
          add_line<format>(sums, a, a_stride, b);
        }
      }
    }
  }
  _Pragma("GCC unroll 1") for (int line = 0; line < lines; ++line, b += b_stride) {
    prefetcher.step();
    add_line<format>(sums, a, a_stride, b);
  }
}

// The eight lines of int4 weights that share their scales.
template <int M, int N>
TXL_INLINE void add_block(I (&sums)[M][N], const Tile& t, const char*& a, const char*& b,
                          Prefetcher& prefetcher) {
#if TXL_SHORT_SUMS
  static_assert(kRunLines * ShortDot::kSteps * 2 * 255 * 8 <= 32768, "a run's sum fits 16 bits");
  const ptrdiff_t a_stride = t.a_stride, b_stride = t.b_stride;
  TXL_UNROLL for (int line = 0; line < 8; line += kRunLines) {
    if (M >= 3 && prefetcher.once_covers_a_run()) {
      prefetcher.step_once_for_a_run();
    } else {
      for (int i = 0; i < kRunLines; ++i) prefetcher.step();
    }
    Shorts shorts[M][N] = {};
    TXL_UNROLL for (int i = 0; i < kRunLines; ++i, b += b_stride) {
      add_line<Format::kInt4, ShortDot>(shorts, a, a_stride, b);
    }
    TXL_EACH_SUM sums[m][n] += pair_sums(shorts[m][n]);
  }
#else
  add_lines<Format::kInt4>(sums, t, a, b, 8, prefetcher);
#endif
}

// M rows by N vectors.
template <Format format, int M, int N, class P>
__attribute__((noinline)) void tile(const Tile& t, int column, P prefetcher) {
  const char *a = t.a, *b = t.b + column * column_bytes(format);
  float* const c = t.c + column;
  const ptrdiff_t stride = t.c_stride;
  if constexpr (__is_same(P, Prefetcher) && (M > 1 || W != 8)) prefetcher.non_temporal = false;
  typename Dot<format>::Sum sums[M][N];
  if constexpr (sums_integers(format)) {
    // Integer sums are scaled once for int8, and after each block for int4.
    constexpr bool blocks = format == Format::kInt4;
    bool accumulate = t.accumulate;
    for (int line = 0; line < t.lines; line += blocks ? 9 : t.lines, accumulate = true) {
      TXL_EACH_SUM sums[m][n] = I{};
      if constexpr (blocks) {
        add_block(sums, t, a, b, prefetcher);
      } else {
        add_lines<format>(sums, t, a, b, t.lines, prefetcher);
      }
      TXL_EACH_SUM {
        float* at = c + m * stride + n * W;
        F scale = blocks ? load<F>(b + n * W * 4) : splat(1.0f), sum = to_float(sums[m][n]);
        store(at, accumulate ? fma(sum, scale, load<F>(at)) : sum * scale);
      }
      if (blocks) b += t.b_stride, prefetcher.step();
    }
  } else {
    if (t.accumulate) {
      TXL_EACH_SUM sums[m][n] = load<F>(c + m * stride + n * W);
    } else {
      TXL_EACH_SUM sums[m][n] = F{};
    }
    add_lines<format>(sums, t, a, b, t.lines, prefetcher);
    TXL_EACH_SUM store(c + m * stride + n * W, sums[m][n]);
  }
}

// The most rows whose sums stay in registers.
constexpr int tile_rows(Format f) {
  const bool unpacks = f == Format::kInt4 || f == Format::kBfloat16;
  return kAccumulators < 24 && (unpacks || (sums_integers(f) && !kDotsInPlace)) ? 4 : 6;
}

template <Format format, int M, int N, class P>
TXL_INLINE void narrowest_tile(const Tile& t, int column, int count, P prefetcher) {
  if constexpr (N * W > kLane) {
    if (count < N * W)
      return narrowest_tile<format, M, N - kLane / W>(t, column, count, prefetcher);
  }
  tile<format, M, N>(t, column, prefetcher);
}

// Up to M rows, by a multiple of 16 columns from `columns.first`. `ahead` is an Ahead, or a
// ReadAhead*, which moves on as fast as b is read.
template <Format format, int M, class Plan>
TXL_INLINE void sweep_on_vectors(const Tile& t, int rows, Span columns, Plan ahead) {
  if constexpr (M > 1) {
    if (rows < M) return sweep_on_vectors<format, M - 1>(t, rows, columns, ahead);
  }
  constexpr int fit = kAccumulators / M * W;
  constexpr int width = fit >= 64 ? 64 : fit >= 32 ? 32 : fit >= 16 ? 16 : 8;
  const int passes = ceil_div(columns.count, width);
  for (int pass = 0, done = 0; pass < passes; ++pass, done += width) {
    narrowest_tile<format, M, width / W>(t, columns.first + done, columns.count - done,
                                         prefetcher_for(t, pass, passes, ahead));
  }
}

}  // namespace
}  // namespace txl
