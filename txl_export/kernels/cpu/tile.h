// The one register tile behind every product. Only the dot instruction differs between formats.
//
// Each output is summed in the same order whatever the tile's shape, so a stream's results don't
// depend on its neighbours in a batch, or on the number of threads.
#pragma once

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
};

// A region that is used only once is prefetched just ahead of its own reading instead.
constexpr int kStreamingDistance = 4096;

// For the start of a streamed region, which nothing before it covers.
TXL_INLINE void prefetch(const void* start, ptrdiff_t distance = 0,
                         int bytes = kStreamingDistance) {
  for (int i = 0; i < bytes; i += 64) prefetch_line(uintptr_t(start) + distance + i);
}

// An address, not a pointer: it may lie outside any object.
struct Prefetcher {
  uintptr_t at, stride;

  TXL_INLINE void step() {
    prefetch_line(at);
    if (stride > 64) {
      prefetch_line(at + 64);
      if (stride > 128) prefetch_line(at + 128), prefetch_line(at + 192);
    }
    at += stride;
  }
};

TXL_INLINE Prefetcher prefetcher_for(const Tile& t, int pass, int passes, Ahead ahead) {
  if (ahead.parts == 1) ahead.distance = kStreamingDistance;
  const uintptr_t stride = ahead.distance ? ceil_div(int(t.b_stride), ahead.parts * passes) : 0;
  return {uintptr_t(t.b) + ahead.distance + stride * t.lines * (ahead.part * passes + pass),
          stride};
}

struct ListPrefetcher {
  ReadAhead* list;
  int stride;

  TXL_INLINE void step() { list->step(stride); }
};

TXL_INLINE ListPrefetcher prefetcher_for(const Tile& t, int, int passes, ReadAhead* list) {
  return {list, least(int(t.b_stride) / passes, ReadAhead::kMostStep)};
}

constexpr bool sums_integers(Format f) {
  return is_quantized(f) || f == Format::kScaledInt8 || f == Format::kByteKeys;
}

// Whether products with this format read activations that were narrowed first.
constexpr bool narrows(Format f) {
  return sums_integers(f) || (f == Format::kBfloat16 && kMultipliesBfloat16);
}

// A line of b is `kSteps` rounds of: weights for each vector, an activation for each row, dots.
template <Format format>
struct Dot {
  using Sum = F;
  static constexpr int kSteps = depth_of(format);
  static TXL_INLINE F weights(const char* b, int step) {
    if constexpr (format == Format::kFloat16) return from_float16(b);
    if constexpr (format == Format::kBfloat16) {
      return (F)(step ? load<U>(b) & 0xffff0000 : load<U>(b) << 16);
    }
    return load<F>(b);
  }
  static TXL_INLINE F activation(const char* a) { return splat(load<float>(a)); }
  static TXL_INLINE F add(F sum, F a, F b) { return fma(a, b, sum); }
};

struct PackedDot {
  static constexpr int kSteps = 1;
  static TXL_INLINE I weights(const char* b, int) { return load<I>(b); }
  static TXL_INLINE I activation(const char* a) { return splat(load<int32_t>(a)); }
};

#if TXL_AVX512 && defined(__AVX512BF16__)
template <>
struct Dot<Format::kBfloat16> : PackedDot {
  using Sum = F;
  static TXL_INLINE F add(F sum, I a, I b) { return dot_bfloat16(sum, a, b); }
};
#endif

template <>
struct Dot<Format::kInt8> : PackedDot {
  using Sum = I;
  static TXL_INLINE I add(I sum, I a, I b) { return dot_int8(sum, a, b); }
};

template <>
struct Dot<Format::kScaledInt8> : PackedDot {
  using Sum = I;
  static TXL_INLINE I weights(const char* b, int) { return byte_pairs(b); }
  static TXL_INLINE I add(I sum, I a, I b) { return dot_int16(sum, a, b); }
};

template <>
struct Dot<Format::kByteKeys> : PackedDot {
  using Sum = I;
  static TXL_INLINE I weights(const char* b, int) { return byte_keys(load<I>(b)); }
  static TXL_INLINE I add(I sum, I a, I b) { return dot_keys(sum, a, b); }
};

template <>
struct Dot<Format::kInt4> : Dot<Format::kInt8> {
  static constexpr int kSteps = 2;
  static TXL_INLINE I weights(const char* b, int step) {
    return step ? high_nibbles(load<I>(b)) : low_nibbles(load<I>(b));
  }
};

// The bytes of a row of `a` that go with this many lines.
template <Format format>
constexpr ptrdiff_t activation_bytes(int lines) {
  return format == Format::kInt4 ? lines / 9 * kInt4Block
                                 : ptrdiff_t{4} * Dot<format>::kSteps * lines;
}

#define TXL_EACH_SUM \
  TXL_UNROLL         \
  for (int m = 0; m < M; ++m) TXL_UNROLL for (int n = 0; n < N; ++n)

template <Format format, int M, int N, class P>
TXL_INLINE void add_lines(typename Dot<format>::Sum (&sums)[M][N], const Tile& t, const char*& a,
                          const char*& b, int lines, P& prefetcher) {
  using D = Dot<format>;
  const ptrdiff_t a_stride = t.a_stride, b_stride = t.b_stride;
  _Pragma("GCC unroll 1") for (int line = 0; line < lines; ++line, b += b_stride) {
    prefetcher.step();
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
}

// M rows by N vectors.
template <Format format, int M, int N, class P>
__attribute__((noinline)) void tile(const Tile& t, int column, P prefetcher) {
  const char *a = t.a, *b = t.b + column * column_bytes(format);
  float* const c = t.c + column;
  const ptrdiff_t stride = t.c_stride;
  typename Dot<format>::Sum sums[M][N];
  if constexpr (sums_integers(format)) {
    // Integer sums are scaled once for int8, and after each block for int4.
    constexpr bool blocks = format == Format::kInt4;
    bool accumulate = t.accumulate;
    for (int line = 0; line < t.lines; line += blocks ? 9 : t.lines, accumulate = true) {
      TXL_EACH_SUM sums[m][n] = I{};
      add_lines<format>(sums, t, a, b, blocks ? 8 : t.lines, prefetcher);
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
  if (kAccumulators < 24 && f == Format::kBfloat16) return 5;
  bool needs_spares = f == Format::kInt4 || (sums_integers(f) && !kDotsInPlace);
  return needs_spares && kAccumulators < 24 ? 4 : 6;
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
