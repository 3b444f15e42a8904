// How each format's weights, b, are loaded and multiplied by a row of activations, a.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace txl {
namespace {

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

#if TXL_SHORT_SUMS
struct ShortDot : Dot<Format::kInt4> {
  using Sum = Shorts;
  static TXL_INLINE Shorts add(Shorts sum, I a, I b) {
    sum += pair_products(a, b);
    asm("" : "+x"(sum));  // or the compiler regroups the additions, and spills
    return sum;
  }
};
#endif

// The bytes of a row of `a` that go with this many lines.
template <Format format>
constexpr ptrdiff_t activation_bytes(int lines) {
  return format == Format::kInt4 ? lines / 9 * kInt4Block
                                 : ptrdiff_t{4} * Dot<format>::kSteps * lines;
}

}  // namespace
}  // namespace txl
