// The float ops that stand in for torch's between the layers. schemas.py says what they compute.
#pragma once

#include "images.h"

namespace pq::ops {

inline Formula::Operation operation_named(std::string_view name) {
  static constexpr std::string_view kNames[]{"add", "sub", "mul", "div", "maximum", "minimum", "abs", "sqrt", "where"};
  const auto found = std::ranges::find(kNames, name);
  return found == std::end(kNames) ? Formula::Operation(activation_named(name)) : Arithmetic(found - kNames);
}

inline Shape broadcast_shape(const std::vector<Tensor>& tensors) {
  Shape shape;
  for (const Tensor& tensor : tensors) {
    const Ints sizes = tensor.sizes();
    if (sizes.size() > shape.size()) shape.insert(shape.begin(), sizes.size() - shape.size(), 1);
    for (size_t i = 0, axis = shape.size() - sizes.size(); i < sizes.size(); ++i, ++axis) {
      require(sizes[i] == 1 || shape[axis] == 1 || sizes[i] == shape[axis], "a tensor of shape ", sizes,
              " does not broadcast with ", Ints(shape));
      if (sizes[i] != 1) shape[axis] = sizes[i];
    }
  }
  return shape;
}

inline OwnedTensor elementwise(const std::vector<Tensor>& tensors, Floats numbers, std::string_view operations,
                               Ints operands, PQ_EPILOGUE_PARAMETERS) {
  Formula formula{broadcast_shape(tensors), {}, {numbers.begin(), numbers.end()}};
  for (const Tensor& tensor : tensors) {
    if (!tensor.is(kBool)) require_type(tensor, kFloat, "each tensor but a mask");
    Formula::Input& input = formula.inputs.emplace_back(Formula::Input{tensor.data(), tensor.is(kBool)});
    const Ints sizes = tensor.sizes(), strides = tensor.strides();
    input.strides.resize(formula.shape.size() - sizes.size());
    for (size_t i = 0; i < sizes.size(); ++i) input.strides.push_back(sizes[i] == 1 ? 0 : strides[i]);
  }
  require(!tensors.empty() && operands.size() == 3 * (std::ranges::count(operations, ' ') + 1u),
          "a formula needs a tensor, and three operands for each operation");
  for (size_t first = 0, start = 0, end; first < operands.size(); first += 3, start = end + 1) {
    end = operations.find(' ', start);
    formula.steps.push_back({operation_named(operations.substr(start, end - start)),
                             {operands[first], operands[first + 1], operands[first + 2]}});
    for (const size_t operand : formula.steps.back().operands)
      require(operand < tensors.size() + numbers.size() + first / 3, "an operand must come before its operation");
  }
  Output output(formula.shape, PQ_EPILOGUE);
  if (!output.empty()) launch([=, epilogue = output.epilogue] { evaluate(formula, epilogue); });
  return output.result();
}

inline OwnedTensor reduce(const Tensor& input, std::string_view reduction, int64_t begin, int64_t end) {
  static constexpr std::string_view kNames[]{"sum", "mean", "norm"};
  const auto found = std::ranges::find(kNames, reduction);
  require(found != std::end(kNames), "there is no reduction '", reduction, "'");
  Shape shape = input.sizes().vec();
  require(0 <= begin && begin < end && end <= input.dim(), "input of shape ", Ints(shape), " lacks those axes");
  const int64_t matrices = product(shape, 0, begin), rows = product(shape, begin, end);
  const int64_t columns = product(shape, end, shape.size());
  std::fill(shape.begin() + begin, shape.begin() + end, 1);
  OwnedTensor output = allocate(shape, kFloat);
  launch([=, values = data_of<float>(input, "input"), kind = Reduction(found - kNames),
          target = data_of<float>(output, "the output")] {
    if (matrices * rows * columns > 0) return pq::reduce(values, matrices, rows, columns, kind, target);
    std::fill_n(target, matrices * columns, kind == Reduction::kMean ? NAN : 0.f);
  });
  return output;
}

inline OwnedTensor gather(const Tensor& input, const Tensor& index) {
  require_type(input, kFloat, "input"), require_type(index, kInt64, "index");
  const Ints sizes = input.sizes(), shape = index.sizes();
  require(!shape.empty() && shape.size() == sizes.size() &&
              std::equal(shape.begin(), shape.end() - 1, sizes.begin(), std::less_equal()),
          "an index of shape ", shape, " does not fit an input of shape ", sizes);
  const Gathering gathering{shape.vec(),
                            input.strides().vec(),
                            index.strides().vec(),
                            static_cast<const float*>(input.data()),
                            static_cast<const int64_t*>(index.data()),
                            sizes.back()};
  OwnedTensor output = allocate(shape, kFloat);
  if (output.numel() > 0)
    launch([=, target = data_of<float>(output, "the output")] { gather_columns(gathering, target); });
  return output;
}

inline OwnedTensor grid_sample(const Tensor& input, const Tensor& grid, bool at_corners) {
  require(input.dim() == 4 && grid.dim() == 4, "input and grid must have four axes");
  require_type(input, kFloat, "input");
  Shape shape{input.size(0), grid.size(1), grid.size(2), 2};
  const float* const points = data_of<float>(grid, "grid", shape);
  std::optional<OwnedTensor> copy;
  const Tensor& pixels = input.strides()[3] == 1 ? input : copy.emplace(contiguous(input));
  const Ints strides = pixels.strides();
  shape[3] = input.size(3);
  const GridSampling sampling{shape[0],
                              input.size(1),
                              input.size(2),
                              shape[3],
                              shape[1] * shape[2],
                              static_cast<const float*>(pixels.data()),
                              {strides[0], strides[1], strides[2]},
                              points,
                              at_corners};
  OwnedTensor output = allocate(shape, kFloat);
  launch([=, target = data_of<float>(output, "the output")] { sample_grid(sampling, target); });
  return output;
}

}  // namespace pq::ops
