// What is done to one row at a time: activations, norms, gates and the parts of a softmax.
// The elementary functions are within a few units of fp32's last place, and NaN stays NaN.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace txl {
namespace {

constexpr float kInfinity = __builtin_inff();

// For x up to 88. It is exactly 0 below -60, so no later product is subnormal, which is slow.
TXL_INLINE F exponential(F x) {
  F shifted = fma(x, splat(1.44269504f), splat(kRounder + 127)), n = shifted - (kRounder + 127);
  F r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  F p = splat(1.0f / 720);
  p = fma(p, r, splat(1.0f / 120));
  p = fma(p, r, splat(1.0f / 24));
  p = fma(p, r, splat(1.0f / 6));
  p = fma(p, r, splat(0.5f));
  p = fma(p, r, splat(1.0f));
  p = fma(p, r, splat(1.0f));
  return x < -60.0f ? F{} : p * (F)((U)shifted << 23);
}

// 2^x to 1 part in 10,000, for x up to 0: enough for weights that are rounded to 16 bits next.
TXL_INLINE F rough_power_of_two(F x) {
  F shifted = x + (kRounder + 127), r = x - (shifted - (kRounder + 127));
  F p = fma(splat(0.0551716f), r, splat(0.242611f));
  p = fma(fma(p, r, splat(0.693261f)), r, splat(0.999928f));
  return x < -80.0f ? F{} : p * (F)((U)shifted << 23);
}

TXL_INLINE F sigmoid(F x) { return 1.0f / (1.0f + exponential(x < -80.0f ? splat(80.0f) : -x)); }
TXL_INLINE F hyperbolic_tangent(F x) { return fma(sigmoid(x + x), splat(2.0f), splat(-1.0f)); }

// The normal distribution's tail is Abramowitz and Stegun's 7.1.26, within 1e-7.
TXL_INLINE F gelu(F x) {
  F z = (F)((U)x & 0x7fffffff) * 0.707106781f, t = 1.0f / fma(z, splat(0.3275911f), splat(1.0f));
  F p = fma(t, splat(1.061405429f), splat(-1.453152027f));
  p = fma(p, t, splat(1.421413741f));
  p = fma(p, t, splat(-0.284496736f));
  p = fma(p, t, splat(0.254829592f));
  F tail = 0.5f * p * t * exponential(-z * z);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

template <Activation kind>
TXL_INLINE F activate(F x) {
  if constexpr (kind == Activation::kRelu) return larger(F{}, x);
  if constexpr (kind == Activation::kGelu) return gelu(x);
  if constexpr (kind == Activation::kGeluTanh) {
    return x * sigmoid(x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
  }
  if constexpr (kind == Activation::kTanh) return hyperbolic_tangent(x);
  return x;
}

// The row's padding is zero, and stays so, because the scale's and the shift's are.
void normalize(const float* in, float* out, int width, const float* scale, const float* shift,
               float epsilon) {
  F sum{}, squares{};
  for (int i = 0; i < width; i += W) sum += load<F>(in + i);
  const float mean = sum_of(sum) / width;
  for (int i = 0; i < width; i += W) {
    F deviation = first(load<F>(in + i) - mean, width - i, 0);
    squares = fma(deviation, deviation, squares);
  }
  const float inverse = 1 / __builtin_sqrtf(sum_of(squares) / width + epsilon);
  for (int i = 0; i < round_up(width, kLane); i += W) {
    F normal = (load<F>(in + i) - mean) * inverse;
    store(out + i, fma(normal, load<F>(scale + i), shift ? load<F>(shift + i) : F{}));
  }
}

void gate_reset(const float* x, const float* branch, const float* stream, float* out, int width) {
  for (int i = 0; i < round_up(width, kLane); i += W) {
    store(out + i, load<F>(x + i) * sigmoid(load<F>(branch + i) + load<F>(stream + i)));
  }
}

void gate_update(float* x, const float* branch, const float* stream, const float* reset,
                 int width) {
  for (int i = 0; i < width; i += W) {
    F z = sigmoid(load<F>(branch + width + i) + load<F>(stream + width + i)), old = load<F>(x + i);
    F h = hyperbolic_tangent(load<F>(branch + 2 * width + i) + load<F>(reset + i));
    store(x + i, first(fma(z, h - old, old), width - i, 0));
  }
}

float peak(const float* values, int count) {
  F best = splat(-kInfinity);
  for (int i = 0; i < count; i += W) {
    best = larger(best, first(load<F>(values + i), count - i, -kInfinity));
  }
  return max_of(best);
}

float sum_exp(const float* values, int count, float top, float sharpness, float* out) {
  constexpr int kRun = 1024;  // short runs in floats, and their total in a double
  double total = 0;
  for (int start = 0; start < count; start += kRun) {
    F sum{};
    for (int i = start; i < least(start + kRun, count); i += W) {
      F term = first(exponential((load<F>(values + i) - top) * sharpness), count - i, 0);
      if (out) store(out + i, term);
      sum += term;
    }
    total += sum_of(sum);
  }
  return float(total);
}

}  // namespace
}  // namespace txl
