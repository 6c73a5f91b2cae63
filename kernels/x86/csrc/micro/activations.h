// Activation functions, to within about 3e-7 of the true value, relative to the larger of it and 1.
#pragma once

#include "simd.h"

namespace pq {
namespace {

// Coefficients are minimax fits, highest power first.
template <int N>
PQ_INLINE F32 polynomial(F32 x, const float (&coefficients)[N]) {
  F32 sum = splat(coefficients[0]);
  PQ_UNROLL for (int i = 1; i < N; ++i) sum = sum * x + coefficients[i];
  return sum;
}

PQ_INLINE F32 clamp(F32 x, float low, float high) { return min(splat(high), max(splat(low), x)); }
PQ_INLINE F32 magnitude(F32 x) { return F32(I32(x) & 0x7fffffff); }

// For x in [-126, 126].
PQ_INLINE F32 exp2_in_range(F32 x) {
  constexpr float kFraction[] = {1.327644087e-3f, 9.675551889e-3f, 5.550713444e-2f,
                                 2.402211954e-1f, 6.931469669e-1f, 1.000000072f};
  const I32 whole = round_to_int(x);
  return polynomial(x - to_float(whole), kFraction) * F32((U32(whole) + 127) << 23);
}

PQ_INLINE F32 exp(F32 x) { return exp2_in_range(clamp(x * 1.442695041f, -126.f, 126.f)); }
PQ_INLINE F32 sigmoid(F32 x) { return 1.f / (1.f + exp(-x)); }

PQ_INLINE F32 tanh(F32 x) {
  const F32 square = x * x;  // the series keeps small values accurate, where the other form cancels
  return square < 0.01f ? x + x * square * (square * (2.f / 15) - 1.f / 3) : 2.f * sigmoid(2.f * x) - 1.f;
}

PQ_INLINE F32 gelu(F32 x) {
  constexpr float kLog2OfNormalTail[] = {2.903858165e-5f,  -7.322879391e-4f, 7.953665386e-3f, -5.320491590e-2f,
                                         -4.589349741e-1f, -1.151144897f,    -9.999991010e-1f};
  const F32 size = min(splat(6.f), magnitude(x));
  return max(F32{}, x) - size * exp2_in_range(polynomial(size, kLog2OfNormalTail));
}

PQ_INLINE F32 hardsigmoid(F32 x) { return clamp(x + 3.f, 0.f, 6.f) * (1.f / 6); }

PQ_INLINE F32 activate(F32 x, Activation activation, float slope) {
  switch (activation) {
    case Activation::kNone: return x;
    case Activation::kGelu: return gelu(x);
    case Activation::kGeluTanh: return x * sigmoid(x * (1.595769122f + 0.07135481627f * x * x));
    case Activation::kSilu: return x * sigmoid(x);
    case Activation::kSigmoid: return sigmoid(x);
    case Activation::kTanh: return tanh(x);
    case Activation::kHardswish: return x * hardsigmoid(x);
    case Activation::kHardsigmoid: return hardsigmoid(x);
    case Activation::kLeakyRelu: return x < 0.f ? x * slope : x;
  }
  __builtin_unreachable();
}

}  // namespace
}  // namespace pq
