// The int8 linear and convolution ops. schemas.py says what they compute.
#pragma once

#include "prologue.h"

namespace pq::ops {

// A float input is quantized here, image by image.
inline Activations activations_of(const Tensor& input, int64_t zero_point, const Geometry& g) {
  if (input.is(kFloat)) {
    const int64_t size = volume(g.input) * g.channels;
    return quantize_rows({{data_of<float>(input, "input"), size}, g.batch, size});
  }
  require(zero_point >= 0 && zero_point <= 255, "zero_point must be from 0 to 255");
  return {data_of<uint8_t>(input, "input"), int32_t(zero_point), nullptr};
}

inline Channels channels_of(const Tensor& weight_sums, const Tensor& scales, const Tensor& bias, int64_t count) {
  return {data_of<int32_t>(weight_sums, "weight_sums", {count}), data_of<float>(scales, "scales", {count}),
          data_of<float>(bias, "bias", {count})};
}

inline PackedWeights packed_weights(const Tensor& weight, const Tensor& limits, const Tensor& weight_sums,
                                    const Tensor& scales, const Tensor& bias, int64_t outputs, const Geometry& g) {
  const int64_t groups = weight.dim() == 4 ? weight.size(0) : 0;
  require(groups > 0 && outputs > 0 && g.channels > 0 && outputs % groups == 0 && g.channels % groups == 0,
          "weight must be packed, in groups that divide the ", g.channels, " input and ", outputs, " output channels");
  const int64_t panels = ceil_div(outputs / groups, kPanel),
                chunks = ceil_div(volume(g.kernel) * g.channels / groups, kChunk);
  return {
      data_of<int8_t>(weight, "weight, for this input,", {groups, panels, chunks, kChunkBytes}),
      reinterpret_cast<Limits*>(data_of<uint8_t>(limits, "limits", {groups, panels, chunks, int64_t(sizeof(Limits))})),
      channels_of(weight_sums, scales, bias, groups * panels * kPanel),
      groups,
      outputs / groups,
      chunks};
}

inline OwnedTensor int8_linear(const Tensor& input, int64_t zero_point, const Tensor& weight, const Tensor& limits,
                               const Tensor& weight_sums, const Tensor& scales, const Tensor& bias, int64_t inputs,
                               int64_t outputs, PQ_EPILOGUE_PARAMETERS, PQ_PROLOGUE_PARAMETERS) {
  Shape shape = input.sizes().vec();
  require(!shape.empty() && shape.back() == inputs && inputs > 0, "input must end in ", inputs, " features, not be ",
          input.sizes());
  const Geometry g{.batch = input.numel() / inputs, .channels = inputs};
  const PackedWeights weights = packed_weights(weight, limits, weight_sums, scales, bias, outputs, g);
  shape.back() = outputs;
  Output output(shape, PQ_EPILOGUE);
  const bool dynamic = input.is(kFloat);
  require(dynamic || prologue == "none", "a prologue needs a float input");
  if (output.empty()) return output.result();
  const Epilogue epilogue = output.epilogue;
  if (dynamic) {
    const FloatInput floats(input, PQ_PROLOGUE);
    launch([=, rows = floats.rows] { convolution(quantize_rows(rows), g, weights, epilogue); });
  } else {
    launch([=, rows = activations_of(input, zero_point, g)] { convolution(rows, g, weights, epilogue); });
  }
  return output.result();
}

inline OwnedTensor int8_conv(const Tensor& input, int64_t zero_point, const Tensor& weight, const Tensor& limits,
                             const Tensor& weight_sums, const Tensor& scales, const Tensor& bias, int64_t inputs,
                             int64_t outputs, Ints kernel, Ints stride, Ints padding, Ints dilation,
                             const std::optional<Tensor>& winograd_key, PQ_EPILOGUE_PARAMETERS) {
  const Geometry g = window_of(input, kernel, stride, padding, dilation);
  require(g.channels == inputs, "input must end in ", inputs, " channels, not be ", input.sizes());
  const PackedWeights weights = packed_weights(weight, limits, weight_sums, scales, bias, outputs, g);
  Output output(output_shape(g, kernel.size(), outputs), PQ_EPILOGUE);
  if (output.empty()) return output.result();
  const Activations pixels = activations_of(input, zero_point, g);
  const int64_t* key = winograd_key ? data_of<int64_t>(*winograd_key, "winograd_key", {2}) : nullptr;
  if (!key || !winograd_convolution(pixels, g, weights, {key[0], key[1]}, output.epilogue)) {
    convolution(pixels, g, weights, output.epilogue);
  }
  return output.result();
}

inline OwnedTensor int8_depthwise_conv(const Tensor& input, int64_t zero_point, const Tensor& weight,
                                       const Tensor& weight_sums, const Tensor& scales, const Tensor& bias,
                                       int64_t inputs, Ints kernel, Ints stride, Ints padding, Ints dilation,
                                       PQ_EPILOGUE_PARAMETERS) {
  const Geometry g = window_of(input, kernel, stride, padding, dilation);
  require(g.channels == inputs, "input must end in ", inputs, " channels, not be ", input.sizes());
  const int64_t padded = round_up(inputs, kTileColumns);
  const auto* weights = reinterpret_cast<const TapPair*>(data_of<int8_t>(
      weight, "weight", {padded / kTileColumns, ceil_div(volume(g.kernel), 2), int64_t(sizeof(TapPair))}));
  const Channels channels = channels_of(weight_sums, scales, bias, padded);
  Output output(output_shape(g, kernel.size(), inputs), PQ_EPILOGUE);
  if (!output.empty())
    depthwise_convolution(activations_of(input, zero_point, g), g, weights, channels, output.epilogue);
  return output.result();
}

}  // namespace pq::ops
