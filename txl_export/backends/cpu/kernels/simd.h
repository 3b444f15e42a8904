// A thin vector layer. With TXL_PORTABLE it has no intrinsics: that is the twin of all the others.
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(TXL_PORTABLE)
#elif defined(__AVX512F__)
#define TXL_AVX512 1
#pragma GCC diagnostic push
#ifndef __clang__  // GCC 12 warns about its own header
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__AVX2__)
#define TXL_AVX2 1
#include <immintrin.h>
#elif defined(__aarch64__)
#define TXL_NEON 1
#include <arm_neon.h>
#endif

#define TXL_INLINE inline __attribute__((always_inline))
#define TXL_UNROLL _Pragma("GCC unroll 16")

namespace txl {
namespace {

#if TXL_AVX512
constexpr int W = 16, kAccumulators = 24;
#elif TXL_AVX2
constexpr int W = 8, kAccumulators = 12;
#elif TXL_NEON
constexpr int W = 4, kAccumulators = 24;
#else
constexpr int W = 4, kAccumulators = 12;
#endif

using F = float __attribute__((vector_size(4 * W)));
using I = int32_t __attribute__((vector_size(4 * W)));
using U = uint32_t __attribute__((vector_size(4 * W)));
using Bytes = int8_t __attribute__((vector_size(4 * W)));
using Halves = uint16_t __attribute__((vector_size(2 * W)));
using Quarters = int8_t __attribute__((vector_size(W)));

template <class T>
TXL_INLINE T load(const void* p) {
  T value;
  memcpy(&value, p, sizeof value);
  return value;
}
template <class T>
TXL_INLINE void store(void* p, T value) {
  memcpy(p, &value, sizeof value);
}

TXL_INLINE F splat(float x) { return x - F{}; }
TXL_INLINE I splat(int32_t x) { return x + I{}; }
TXL_INLINE F to_float(I x) { return __builtin_convertvector(x, F); }
TXL_INLINE F larger(F a, F b) { return a > b ? a : b; }
TXL_INLINE F smaller(F a, F b) { return a < b ? a : b; }

TXL_INLINE I lanes() {
  static constexpr int32_t kCounting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I>(kCounting);
}
// The first `count` lanes of x, and `fill` in the others.
TXL_INLINE F first(F x, int count, float fill) { return lanes() < count ? x : splat(fill); }

// Spelt out, so that no result depends on what the compiler chose to fuse in one tile or another.
TXL_INLINE F fma(F a, F b, F c) {
#if TXL_AVX512
  return _mm512_fmadd_ps(a, b, c);
#elif TXL_AVX2
  return _mm256_fmadd_ps(a, b, c);
#elif TXL_NEON
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Folds the lanes pairwise, and leaves the result in all of them.
template <class Combine>
TXL_INLINE float fold(F x, Combine combine) {
#if TXL_AVX512
  x = combine(x,
              __builtin_shufflevector(x, x, 8, 9, 10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 4, 5, 6, 7));
  x = combine(x, __builtin_shufflevector(x, x, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3));
  x = combine(x, __builtin_shufflevector(x, x, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1));
#elif TXL_AVX2
  x = combine(x, __builtin_shufflevector(x, x, 4, 5, 6, 7, 0, 1, 2, 3));
  x = combine(x, __builtin_shufflevector(x, x, 2, 3, 0, 1, 2, 3, 0, 1));
#else
  x = combine(x, __builtin_shufflevector(x, x, 2, 3, 0, 1));
#endif
  return combine(x, splat(x[1]))[0];
}
TXL_INLINE float sum_of(F x) {
  return fold(x, [](F a, F b) { return a + b; });
}
TXL_INLINE float max_of(F x) {
  return fold(x, [](F a, F b) { return larger(a, b); });
}

// Adding this rounds a small float to an integer, which is then in the sum's low bits.
constexpr float kRounder = 0x1.8p23f;
TXL_INLINE I nearest(F x) { return (I)((U)(x + kRounder) - (U)splat(kRounder)); }

TXL_INLINE Quarters low_bytes(I x) { return __builtin_convertvector(x, Quarters); }

TXL_INLINE Halves low_halves(I x) { return __builtin_convertvector(x, Halves); }

TXL_INLINE F from_float16(const void* p) {
#if TXL_AVX512
  return _mm512_cvtph_ps(load<__m256i>(p));
#elif TXL_AVX2
  return _mm256_cvtph_ps(load<__m128i>(p));
#elif TXL_NEON
  return vcvt_f32_f16(load<float16x4_t>(p));
#else
  U bits = __builtin_convertvector(load<Halves>(p), U), size = (bits & 0x7fff) << 13;
  U scaled = (U)((F)size * 0x1p112f);
  return (F)((size >= 0x7c00u << 13 ? size | 0x7f800000 : scaled) | (bits & 0x8000) << 16);
#endif
}

TXL_INLINE Halves to_float16(F x) {
#if TXL_AVX512
  return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif TXL_AVX2
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif TXL_NEON
  return (Halves)vcvt_f16_f32(x);
#else
  U size = (U)x & 0x7fffffff;
  U normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  U subnormal = (U)((F)size + 0.5f) - (U)splat(0.5f);
  U beyond = size > 0x7f800000 ? U{} + 0x7e00 : U{} + 0x7c00;
  U half = size >= 143u << 23 ? beyond : size < 113u << 23 ? subnormal : normal;
  return __builtin_convertvector(half | ((U)x >> 16 & 0x8000), Halves);
#endif
}

#if TXL_AVX512 && defined(__AVX512BF16__)
constexpr bool kMultipliesBfloat16 = true;
TXL_INLINE Halves to_bfloat16(F x) { return (Halves)_mm512_cvtneps_pbh(x); }
TXL_INLINE F dot_bfloat16(F sums, I a, I b) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}
#else
constexpr bool kMultipliesBfloat16 = false;
TXL_INLINE Halves to_bfloat16(F x) {
  U rounded = ((U)x + 0x7fff + ((U)x >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? rounded : U{} + 0x7fc0, Halves);
}
#endif

// x86 multiplies unsigned activations by signed weights. Elsewhere both are signed.
#if TXL_AVX512 || TXL_AVX2
constexpr int kLowestActivation = 0;
#else
constexpr int kLowestActivation = -128;
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || TXL_NEON
constexpr bool kDotsInPlace = true;
#else
constexpr bool kDotsInPlace = false;  // a dot needs spare registers
#endif

// Without VNNI a dot has two halves, and small products can be summed in 16 bits between them.
#if TXL_AVX2 && !defined(__AVXVNNI__)
#define TXL_SHORT_SUMS 1
using Shorts = int16_t __attribute__((vector_size(4 * W)));
TXL_INLINE Shorts pair_products(I a, I b) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}
TXL_INLINE I pair_sums(Shorts x) { return (I)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1)); }
#endif

// Adds four byte products to each lane. Weights lie within 64, so 16-bit pairs never saturate.
TXL_INLINE I dot_int8(I sums, I a, I b) {
#if TXL_AVX512 && defined(__AVX512VNNI__)
  return (I)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif TXL_AVX512
  __m512i pairs = _mm512_maddubs_epi16((__m512i)a, (__m512i)b);
  return (I)_mm512_add_epi32((__m512i)sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
#elif TXL_AVX2 && defined(__AVXVNNI__)
  return (I)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
#elif TXL_AVX2
  return (I)((U)sums + (U)pair_sums(pair_products(a, b)));
#elif TXL_NEON && defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sums, (int8x16_t)a, (int8x16_t)b);
#elif TXL_NEON
  int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)a), vget_low_s8((int8x16_t)b));
  return vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8((int8x16_t)a, (int8x16_t)b)));
#else
  for (int shift = 0; shift < 32; shift += 8) {
    sums += ((I)((U)a << shift) >> 24) * ((I)((U)b << shift) >> 24);
  }
  return sums;
#endif
}

// Signed queries times keys that are stored plus 128. x86 leaves that offset in the sum, and where
// its 16-bit pairs could saturate, a query has 7 bits.
#if TXL_AVX512 || TXL_AVX2
constexpr int kKeyOffset = 128, kLargestQuery = kDotsInPlace ? 127 : 64;
TXL_INLINE I byte_keys(I stored) { return stored; }
TXL_INLINE I dot_keys(I sums, I query, I keys) { return dot_int8(sums, keys, query); }
#else
constexpr int kKeyOffset = 0, kLargestQuery = 127;
TXL_INLINE I byte_keys(I stored) { return (I)((U)stored ^ 0x80808080); }
TXL_INLINE I dot_keys(I sums, I query, I keys) { return dot_int8(sums, query, keys); }
#endif

// Two signed bytes for each lane, widened as `dot_int16` wants them.
TXL_INLINE I byte_pairs(const void* p) {
#if TXL_AVX512
  return (I)_mm512_cvtepi8_epi16(load<__m256i>(p));
#elif TXL_AVX2
  return (I)_mm256_cvtepi8_epi16(load<__m128i>(p));
#elif TXL_NEON
  const int8x8_t x = load<int8x8_t>(p);
  return (I)vmovl_s8(vtbl1_s8(x, vcreate_s8(0x0705030106040200)));
#else
  return __builtin_convertvector(load<Halves>(p), I);
#endif
}

// Adds two 16-bit products to each lane. All of a's lanes hold the same pair.
TXL_INLINE I dot_int16(I sums, I a, I b) {
#if TXL_AVX512 && defined(__AVX512VNNI__)
  return (I)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif TXL_AVX512
  return (I)_mm512_add_epi32((__m512i)sums, _mm512_madd_epi16((__m512i)a, (__m512i)b));
#elif TXL_AVX2 && defined(__AVXVNNI__)
  return (I)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
#elif TXL_AVX2
  return (I)_mm256_add_epi32((__m256i)sums, _mm256_madd_epi16((__m256i)a, (__m256i)b));
#elif TXL_NEON
  sums = vmlal_laneq_s16(sums, vget_low_s16((int16x8_t)b), (int16x8_t)a, 0);
  return vmlal_high_laneq_s16(sums, (int16x8_t)b, (int16x8_t)a, 1);
#else
  auto field = [](I x, int above, int bits) { return (I)((U)x << above) >> (32 - bits); };
  return (I)((U)sums + (U)(field(a, 16, 16) * field(b, 24, 8) + (a >> 16) * field(b, 16, 8)));
#endif
}

// A byte's two signed weights, each times kNibbleScale. Where nothing can saturate, a nibble in
// a byte's top half is a signed number as it lies.
#if TXL_SHORT_SUMS
constexpr float kNibbleScale = 1;
TXL_INLINE I low_nibbles(I x) {  // x86 can't shift bytes, so it looks them up
  const __m128i values = _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1);
  return (I)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(values), (__m256i)(x & 0x0f0f0f0f));
}
TXL_INLINE I high_nibbles(I x) { return low_nibbles(x >> 4); }
#else
#if (TXL_AVX512 && !defined(__AVX512VNNI__)) || TXL_NEON
constexpr float kNibbleScale = 1;
TXL_INLINE I high_nibbles(I x) { return (I)((Bytes)x >> 4); }
#else
constexpr float kNibbleScale = 16;
TXL_INLINE I high_nibbles(I x) { return (I)((U)x & 0xf0f0f0f0); }
#endif
TXL_INLINE I low_nibbles(I x) { return high_nibbles((I)((U)x << 4)); }
#endif

}  // namespace
}  // namespace txl
