// Activation functions, to within about 3e-7 of the true value, relative to the larger of it and 1.
#pragma once

#include "values.h"

namespace pq {
namespace {

PQ_INLINE F32 clamp(F32 x, float low, float high) { return min(splat(high), max(splat(low), x)); }
PQ_INLINE F32 magnitude(F32 x) { return F32(I32(x) & 0x7fffffff); }
PQ_INLINE F32 hardsigmoid(F32 x) { return clamp(x + 3.f, 0.f, 6.f) * (1.f / 6); }

// Coefficients are minimax fits, highest power first.
template <int N, int kCount>
PQ_INLINE Values<N> polynomial(Values<N> x, const float (&coefficients)[kCount]) {
  Values<N> sum = each([&](F32) { return splat(coefficients[0]); }, x);
  PQ_FOR_UNROLLED (int i = 1; i < kCount; ++i)
    sum = each([&](F32 s, F32 v) { return pinned(s * v + coefficients[i]); }, sum, x);
  return sum;
}

// For x in [-126, 126].
template <int N>
PQ_INLINE Values<N> exp2_in_range(Values<N> x) {
  constexpr float kFraction[] = {1.327644087e-3f, 9.675551889e-3f, 5.550713444e-2f,
                                 2.402211954e-1f, 6.931469669e-1f, 1.000000072f};
  return each(times_power_of_two, polynomial(each([](F32 v) { return v - nearest_whole(v); }, x), kFraction), x);
}

template <int N>
PQ_INLINE Values<N> sigmoid(Values<N> x) {
  const Values<N> powers = each([](F32 v) { return clamp(v * -1.442695041f, -126.f, 126.f); }, x);
  return each([](F32 e) { return 1.f / (1.f + e); }, exp2_in_range(powers));
}

template <int N>
PQ_INLINE Values<N> tanh(Values<N> x) {
  const auto choose = [](F32 v, F32 of_double) {
    const F32 square = v * v;  // the series keeps small values accurate, where the other form cancels
    return square < 0.01f ? v + v * square * (square * (2.f / 15) - 1.f / 3) : 2.f * of_double - 1.f;
  };
  return each(choose, x, sigmoid(each([](F32 v) { return 2.f * v; }, x)));
}

template <int N>
PQ_INLINE Values<N> gelu(Values<N> x) {
  constexpr float kLog2OfNormalTail[] = {2.903858165e-5f,  -7.322879391e-4f, 7.953665386e-3f, -5.320491590e-2f,
                                         -4.589349741e-1f, -1.151144897f,    -9.999991010e-1f};
  const Values<N> sizes = each([](F32 v) { return min(splat(6.f), magnitude(v)); }, x);
  return each([](F32 v, F32 size, F32 tail) { return max(F32{}, v) - size * tail; }, x, sizes,
              exp2_in_range(polynomial(sizes, kLog2OfNormalTail)));
}

template <int N>
PQ_INLINE Values<N> activate(Values<N> x, Activation activation, float slope) {
  const auto times = [](F32 a, F32 b) { return a * b; };
  switch (activation) {
    case Activation::kNone:
      return x;
    case Activation::kGelu:
      return gelu(x);
    case Activation::kGeluTanh:
      return each(times, x, sigmoid(each([](F32 v) { return v * (1.595769122f + 0.07135481627f * v * v); }, x)));
    case Activation::kSilu:
      return each(times, x, sigmoid(x));
    case Activation::kSigmoid:
      return sigmoid(x);
    case Activation::kTanh:
      return tanh(x);
    case Activation::kHardswish:
      return each(times, x, each(hardsigmoid, x));
    case Activation::kHardsigmoid:
      return each(hardsigmoid, x);
    case Activation::kLeakyRelu:
      return each([&](F32 v) { return v < 0.f ? v * slope : v; }, x);
  }
  __builtin_unreachable();
}

}  // namespace
}  // namespace pq
