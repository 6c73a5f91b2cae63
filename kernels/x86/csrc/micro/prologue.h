// What comes before a linear layer in a transformer: a norm, or a gate. Outputs are writable for whole panels.
#pragma once

#include "epilogue.h"

namespace pq {
namespace {

template <class Term>
PQ_INLINE float mean_of(const float* row, int64_t size, Term term) {
  F32 sums[kWide] = {};
  int64_t i = 0;
  for (; i + kWideColumns <= size; i += kWideColumns) {
    PQ_FOR_UNROLLED (int v = 0; v < kWide; ++v) sums[v] += term(load<F32>(row + i + v * kLanes));
  }
  for (; i + kLanes <= size; i += kLanes) sums[0] += term(load<F32>(row + i));
  float sum = sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  for (; i < size; ++i) sum += term(row[i]);
  return sum / size;
}

void normalize_row(const float* row, int64_t size, const Norm& norm, float* output) {
  const float mean = norm.centers ? mean_of(row, size, [](auto x) { return x; }) : 0;
  const float factor =
      1 / __builtin_sqrtf(mean_of(row, size, [&](auto x) { return (x - mean) * (x - mean); }) + norm.epsilon);
  along_wide_row(
      size, [&, weight = norm.weight, bias = norm.bias]<int N>(Constant<N>, int64_t i, int columns) PQ_INLINED {
        const auto normal = each([&](F32 x) { return (x - mean) * factor; }, read_floats<N>(row, i, columns));
        const auto weights = weight ? read_floats<N>(weight, i, columns) : each([](F32) { return splat(1.f); }, normal);
        const auto biases = bias ? read_floats<N>(bias, i, columns) : Values<N>{};
        store_floats(output + i, each([](F32 x, F32 w, F32 b) { return x * w + b; }, normal, weights, biases));
      });
}

void gate_row(const float* row, int64_t size, Activation activation, const float* factors, float* output) {
  along_wide_row(size, [&]<int N>(Constant<N>, int64_t i, int columns) PQ_INLINED {
    const auto gates = activate(read_floats<N>(row, i, columns), activation, 0);
    store_floats(output + i, each([](F32 a, F32 b) { return a * b; }, gates, read_floats<N>(factors, i, columns)));
  });
}

}  // namespace
}  // namespace pq
