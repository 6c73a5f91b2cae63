// What comes before a linear layer in a transformer: a norm, or a gate. Outputs are writable for whole panels.
#pragma once

#include "epilogue.h"

namespace pq {
namespace {

template <class Term>
PQ_INLINE float mean_of(const float* row, int64_t size, Term term) {
  F32 sums[kPerPanel] = {};
  int64_t i = 0;
  for (; i + kPanel <= size; i += kPanel) {
    PQ_UNROLL for (int v = 0; v < kPerPanel; ++v) sums[v] += term(load<F32>(row + i + v * kLanes));
  }
  float sum = 0;
  PQ_UNROLL for (F32 part : sums) sum += sum_lanes(part);
  for (; i < size; ++i) sum += term(row[i]);
  return sum / size;
}

void normalize_row(const float* row, int64_t size, const Norm& norm, float* output) {
  const float mean = norm.centers ? mean_of(row, size, [](auto x) { return x; }) : 0;
  const float factor = 1 / __builtin_sqrtf(mean_of(row, size, [&](auto x) { return (x - mean) * (x - mean); }) + norm.epsilon);
  along_row(size, [&, weight = norm.weight, bias = norm.bias](int64_t i, int columns) __attribute__((always_inline)) {
    const PanelValues values = read_floats(row, i, columns), weights = read_floats(weight ? weight : row, i, columns);
    const PanelValues biases = bias ? read_floats(bias, i, columns) : PanelValues{};
    PQ_UNROLL for (int v = 0; v < kPerPanel; ++v) {
      const F32 normal = (values.vectors[v] - mean) * factor;
      store(output + i + v * kLanes, (weight ? normal * weights.vectors[v] : normal) + biases.vectors[v]);
    }
  });
}

void gate_row(const float* row, int64_t size, Activation activation, const float* factors, float* output) {
  along_row(size, [&](int64_t i, int columns) __attribute__((always_inline)) {
    const PanelValues values = read_floats(row, i, columns), others = read_floats(factors, i, columns);
    PQ_UNROLL for (int v = 0; v < kPerPanel; ++v) store(output + i + v * kLanes, activate(values.vectors[v], activation, 0) * others.vectors[v]);
  });
}

}  // namespace
}  // namespace pq
