// What is done to one row at a time: norms, gates and the parts of a softmax.
#pragma once

#include "functions.h"

namespace txl {
namespace {

constexpr float kInfinity = __builtin_inff();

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
