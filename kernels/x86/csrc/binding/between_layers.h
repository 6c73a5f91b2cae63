// The pooling and pointwise ops. schemas.py says what they compute.
#pragma once

#include "prologue.h"

namespace pq::ops {

inline OwnedTensor int8_pointwise(const Tensor& input, Floats input_qparams, PQ_EPILOGUE_PARAMETERS) {
  const Matrix values = matrix_of(input, input_qparams, "input");
  Output output(input.sizes(), PQ_EPILOGUE);
  launch([=, size = input.numel(), epilogue = output.epilogue] { pointwise(values, size, epilogue); });
  return output.result();
}

inline OwnedTensor int8_image(const Tensor& input, PQ_EPILOGUE_PARAMETERS) {
  Shape shape = input.sizes().vec();
  require(shape.size() > 2 && !residual && !output_qparams.empty(),
          "an image has channels and pixels, and becomes bytes with no residual");
  const int64_t images = shape[0], channels = shape[1];
  std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  const Matrix planes = matrix_of(input, {}, "input");
  Output output(shape, PQ_EPILOGUE);
  if (!output.empty()) quantize_planes(planes, images, channels, input.numel() / (images * channels), output.epilogue);
  return output.result();
}

inline OwnedTensor int8_affine(const std::vector<Tensor>& parts, const Tensor& factors, const Tensor& shifts,
                               PQ_EPILOGUE_PARAMETERS) {
  require(!parts.empty() && parts[0].dim() > 0, "parts must be tensors with channels");
  Shape shape = parts[0].sizes().vec();
  std::vector<Matrix> matrices;
  int64_t channels = 0;
  for (const Tensor& part : parts) {
    matrices.push_back(matrix_of(part, {}, "each part"));
    channels += shape.back() = matrices.back().stride;
    require_shape(part, shape, "each part");
  }
  const Channels each{nullptr, data_of<float>(factors, "factors", {channels + kPanel}),
                      data_of<float>(shifts, "shifts", {channels + kPanel})};
  shape.back() = channels;
  Output output(shape, PQ_EPILOGUE);
  if (!output.empty()) affine(matrices, output.tensor.numel() / channels, each, output.epilogue);
  return output.result();
}

inline OwnedTensor softmax(const Tensor& input, PQ_EPILOGUE_PARAMETERS) {
  require(input.dim() > 0, "input must have an axis");
  const Matrix scores = matrix_of(input, {}, "input");
  Output output(input.sizes(), PQ_EPILOGUE);
  if (!output.empty()) pq::softmax(scores, input.numel() / scores.stride, output.epilogue);
  return output.result();
}

inline OwnedTensor int8_max_pool(const Tensor& input, Ints kernel, Ints stride, Ints padding, Ints dilation,
                                 bool ceil_mode) {
  const Geometry g = window_of(input, kernel, stride, padding, dilation, ceil_mode);
  const Dtype dtype = input.is(kFloat) ? kFloat : kUint8;
  const Matrix pixels{data_of(input, dtype, "input"), g.channels, !input.is(kFloat)};
  OwnedTensor output = allocate(output_shape(g, kernel.size(), g.channels), dtype);
  max_pool(pixels, g, output.data());
  return output;
}

inline OwnedTensor average(const Tensor& input, Floats input_qparams, const Geometry& g, Divisor divisor,
                           PQ_EPILOGUE_PARAMETERS) {
  constexpr int64_t kLargestWindow = INT32_MAX / 255;
  require(input_qparams.empty() || volume(g.kernel) <= kLargestWindow, "an average over more than ", kLargestWindow,
          " pixels could overflow; leave this pooling layer in float");
  const Matrix pixels = matrix_of(input, input_qparams, "input");
  Output output(output_shape(g, input.dim() - 2, g.channels), PQ_EPILOGUE);
  average_pool(pixels, g, divisor, output.epilogue);
  return output.result();
}

inline OwnedTensor int8_avg_pool(const Tensor& input, Floats input_qparams, Ints kernel, Ints stride, Ints padding,
                                 bool ceil_mode, bool count_include_pad, PQ_EPILOGUE_PARAMETERS) {
  const Geometry g = window_of(input, kernel, stride, padding, Shape(kernel.size(), 1), ceil_mode);
  return average(input, input_qparams, g, count_include_pad ? Divisor::kPixelsWithPadding : Divisor::kPixelsInImage,
                 PQ_EPILOGUE);
}

inline OwnedTensor int8_adaptive_avg_pool(const Tensor& input, Floats input_qparams, Ints size,
                                          PQ_EPILOGUE_PARAMETERS) {
  Geometry g = images_of(input, size.size());
  for (size_t i = 0, axis = 3 - size.size(); i < size.size(); ++i, ++axis) {
    require(size[i] > 0, "the output's size must be positive");
    g.output[axis] = size[i];
    g.kernel[axis] = std::min(g.input[axis], ceil_div(g.input[axis], size[i]) + 1);  // the largest window
  }
  return average(input, input_qparams, g, Divisor::kAdaptiveWindow, PQ_EPILOGUE);
}

}  // namespace pq::ops
