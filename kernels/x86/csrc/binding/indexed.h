// The ops whose rows read different weights: tables, experts and batches. schemas.py says what they compute.
#pragma once

#include "grouped.h"
#include "layers.h"

namespace pq::ops {

inline Indices indices_of(const Tensor& tensor, const char* name) {
  const bool are_narrow = tensor.is(kInt32);
  return {data_of(tensor, are_narrow ? kInt32 : kInt64, name), tensor.numel(), are_narrow};
}

template <class Table>
OwnedTensor look_up(const Tensor& rows, const Table& table, int64_t size) {
  Shape shape = rows.sizes().vec();
  shape.push_back(size);
  OwnedTensor output = allocate(shape, kFloat);
  launch([=, indices = indices_of(rows, "rows"), target = data_of<float>(output, "the output")] {
    lookup(indices, table, target);
  });
  return output;
}

inline OwnedTensor int8_lookup(const Tensor& rows, const Tensor& weight, const Tensor& scales, int64_t inputs) {
  const int64_t count = scales.numel();
  const bool is_packed = weight.dim() == 4;
  require(inputs > 0, "a row needs at least one value");
  const Shape shape =
      is_packed ? Shape{1, ceil_div(count, kPanel), ceil_div(inputs, kChunk), kChunkBytes} : Shape{count, inputs};
  const Int8Table table{data_of<int8_t>(weight, "weight", shape), is_packed, data_of<float>(scales, "scales"), count,
                        inputs};
  return look_up(rows, table, inputs);
}

inline OwnedTensor grouped_lookup(const Tensor& rows, int64_t inputs, PQ_GROUPED_PARAMETERS(weight, Tensor)) {
  return look_up(rows, grouped_weights(inputs, PQ_GROUPED(weight)), inputs);
}

// `weights` are the driver's arguments for the whole stack.
template <class... Weights>
OwnedTensor route(const FloatRows& rows, const Tensor& experts, int64_t count, int64_t outputs, Weights... weights) {
  require(count > 0 && outputs % count == 0, "a stack of ", outputs, " outputs cannot hold ", count, " experts");
  require_shape(experts, {rows.count}, "experts");
  const Routes routes{indices_of(experts, "experts"), count, outputs / count};
  OwnedTensor output = allocate({rows.count, routes.outputs}, kFloat);
  launch([=, target = data_of<float>(output, "the output")] { pq::experts(rows, routes, weights..., target); });
  return output;
}

inline PackedWeights packed_stack(const Tensor& weight, const Tensor& limits, const Tensor& weight_sums,
                                  const Tensor& scales, const Tensor& bias, int64_t inputs, int64_t outputs) {
  const PackedWeights weights =
      packed_weights(weight, limits, weight_sums, scales, bias, outputs, {.channels = inputs});
  require(weights.groups == 1, "weight must be packed as one matrix");
  return weights;
}

inline void require_rows(const Tensor& input, int64_t inputs) {
  require(input.dim() == 2 && input.size(1) == inputs && inputs > 0, "input must be rows of ", inputs,
          " features, not ", input.sizes());
}

inline OwnedTensor grouped_experts(const Tensor& input, bool quantize_input, int64_t inputs,
                                   PQ_GROUPED_PARAMETERS(weight, Tensor), const Tensor& experts, int64_t count,
                                   PQ_PROLOGUE_PARAMETERS) {
  require_rows(input, inputs);
  const GroupedWeights weights = grouped_weights(inputs, PQ_GROUPED(weight));
  if (quantize_input) require_integers(weights.panel);
  return route(FloatInput(input, PQ_PROLOGUE).rows, experts, count, weight_outputs, quantize_input, weights);
}

inline OwnedTensor int8_experts(const Tensor& input, const Tensor& weight, const Tensor& limits,
                                const Tensor& weight_sums, const Tensor& scales, const Tensor& bias, int64_t inputs,
                                int64_t outputs, const Tensor& experts, int64_t count, PQ_PROLOGUE_PARAMETERS) {
  require_rows(input, inputs);
  const PackedWeights weights = packed_stack(weight, limits, weight_sums, scales, bias, inputs, outputs);
  return route(FloatInput(input, PQ_PROLOGUE).rows, experts, count, outputs, weights);
}

template <class... Weights>
OwnedTensor multiply_batch(const Tensor& input, int64_t inputs, int64_t outputs, Weights... weights) {
  Shape shape = input.sizes().vec();
  const int64_t count = shape.size() > 1 ? shape.end()[-2] : 0;
  require(count > 0 && outputs % count == 0 && shape.back() == inputs, "input must be [..., matrices, ", inputs,
          "] for a batch of ", outputs, " outputs, not ", input.sizes());
  const FloatRows rows{matrix_of(input, {}, "input"), input.numel() / inputs, inputs};
  const Routes routes{{}, count, shape.back() = outputs / count};
  OwnedTensor output = allocate(shape, kFloat);
  launch([=, target = data_of<float>(output, "the output")] { pq::experts(rows, routes, weights..., target); });
  return output;
}

inline OwnedTensor grouped_batched(const Tensor& input, bool quantize_input, int64_t inputs,
                                   PQ_GROUPED_PARAMETERS(weight, Tensor)) {
  const GroupedWeights weights = grouped_weights(inputs, PQ_GROUPED(weight));
  if (quantize_input) require_integers(weights.panel);
  return multiply_batch(input, inputs, weight_outputs, quantize_input, weights);
}

inline OwnedTensor int8_batched(const Tensor& input, const Tensor& weight, const Tensor& limits,
                                const Tensor& weight_sums, const Tensor& scales, const Tensor& bias, int64_t inputs,
                                int64_t outputs) {
  require(inputs > 0, "a row needs at least one value");
  return multiply_batch(input, inputs, outputs,
                        packed_stack(weight, limits, weight_sums, scales, bias, inputs, outputs));
}

}  // namespace pq::ops
