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

inline WordQParams word_qparams_of(Floats given) {
  const auto is_code = [](double code) { return code >= 0 && code <= 65535; };
  require(given.size() == 4 && given[0] >= 0 && std::isfinite(given[0]) &&
              std::all_of(given.begin() + 1, given.end(), is_code) && given[2] <= given[3],
          "word_qparams must be a scale, a zero point, and the first and the last code, from 0 to 65535");
  return {float(given[0]), int32_t(given[1]), int32_t(given[2]), int32_t(given[3])};
}

inline FloatRows pixels_of(const Tensor& input, const Geometry& g) {
  return {{data_of<float>(input, "input"), g.channels}, g.batch * volume(g.input), g.channels};
}

inline void convolve(const Tensor& input, int64_t zero_point, Floats word_qparams, const Geometry& g,
                     const WordLayer& layer, const Epilogue& epilogue) {
  if (word_qparams.empty()) return layer.run(activations_of(input, zero_point, g), g, layer.channels, epilogue);
  multiply_words(pixels_of(input, g), word_qparams_of(word_qparams), g, layer, epilogue);
}

// With a key, it tries Winograd's convolution first.
inline WordLayer layer_of(const PackedWeights& weights, const int64_t* key) {
  const auto run = [=](const Activations& input, const Geometry& g, const Channels& channels,
                       const Epilogue& epilogue) {
    PackedWeights w = weights;
    w.channels = channels;
    if (key && suits_winograd(g, w)) return winograd_convolution(input, g, w, {key[0], key[1]}, epilogue);
    convolution(input, g, w, epilogue);
  };
  const int64_t outputs = weights.groups * round_up(weights.outputs_per_group, kPanel);
  return {run, weights.channels, outputs, outputs * weights.chunks * kChunk, weights, key != nullptr};
}

inline OwnedTensor int8_linear(const Tensor& input, int64_t zero_point, const Tensor& weight, const Tensor& limits,
                               const Tensor& weight_sums, const Tensor& scales, const Tensor& bias, int64_t inputs,
                               int64_t outputs, PQ_EPILOGUE_PARAMETERS, PQ_PROLOGUE_PARAMETERS, Floats word_qparams) {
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
  if (!word_qparams.empty()) {
    require(float(word_qparams[0]) > 0, "a linear layer's word_qparams need a positive scale");
    const FloatInput floats(input, PQ_PROLOGUE);
    launch([=, rows = floats.rows, words = word_qparams_of(word_qparams), layer = layer_of(weights, nullptr)] {
      multiply_words(rows, words, g, layer, epilogue);
    });
  } else if (dynamic) {
    const FloatInput floats(input, PQ_PROLOGUE);
    launch([=, rows = floats.rows] { convolution(quantize_rows(rows), g, weights, epilogue); });
  } else {
    launch([=, rows = activations_of(input, zero_point, g)] { convolution(rows, g, weights, epilogue); });
  }
  return output.result();
}

inline OwnedTensor int8_mlp(const Tensor& input, const Tensor& first_weight, const Tensor& first_limits,
                            const Tensor& first_weight_sums, const Tensor& first_scales, const Tensor& first_bias,
                            int64_t first_inputs, std::string_view first_activation, double first_slope,
                            Floats first_clamp, const Tensor& weight, const Tensor& limits, const Tensor& weight_sums,
                            const Tensor& scales, const Tensor& bias, int64_t inputs, int64_t outputs,
                            PQ_EPILOGUE_PARAMETERS, PQ_PROLOGUE_PARAMETERS) {
  Shape shape = input.sizes().vec();
  require(!shape.empty() && shape.back() == first_inputs && first_inputs > 0, "input must end in ", first_inputs,
          " features, not be ", input.sizes());
  const PackedWeights first = packed_weights(first_weight, first_limits, first_weight_sums, first_scales, first_bias,
                                             inputs, {.channels = first_inputs});
  const PackedWeights second = packed_weights(weight, limits, weight_sums, scales, bias, outputs, {.channels = inputs});
  require(first.groups == 1 && second.groups == 1, "the weights must be packed as one group");
  const Epilogue between = activating(first_activation, first_slope, first_clamp);
  shape.back() = outputs;
  Output output(shape, PQ_EPILOGUE);
  const FloatInput floats(input, PQ_PROLOGUE);
  if (!output.empty())
    launch([=, rows = floats.rows, epilogue = output.epilogue] { mlp(rows, first, between, second, epilogue); });
  return output.result();
}

inline OwnedTensor int8_conv(const Tensor& input, int64_t zero_point, const Tensor& weight, const Tensor& limits,
                             const Tensor& weight_sums, const Tensor& scales, const Tensor& bias, int64_t inputs,
                             int64_t outputs, Ints kernel, Ints stride, Ints padding, Ints dilation,
                             const std::optional<Tensor>& winograd_key, PQ_EPILOGUE_PARAMETERS, Floats word_qparams) {
  const Geometry g = window_of(input, kernel, stride, padding, dilation);
  require(g.channels == inputs, "input must end in ", inputs, " channels, not be ", input.sizes());
  const PackedWeights weights = packed_weights(weight, limits, weight_sums, scales, bias, outputs, g);
  Output output(output_shape(g, kernel.size(), outputs), PQ_EPILOGUE);
  if (output.empty()) return output.result();
  const int64_t* key = winograd_key ? data_of<int64_t>(*winograd_key, "winograd_key", {2}) : nullptr;
  convolve(input, zero_point, word_qparams, g, layer_of(weights, key), output.epilogue);
  return output.result();
}

inline OwnedTensor int8_depthwise_conv(const Tensor& input, int64_t zero_point, const Tensor& weight,
                                       const Tensor& weight_sums, const Tensor& scales, const Tensor& bias,
                                       int64_t inputs, Ints kernel, Ints stride, Ints padding, Ints dilation,
                                       PQ_EPILOGUE_PARAMETERS, Floats word_qparams) {
  const Geometry g = window_of(input, kernel, stride, padding, dilation);
  require(g.channels == inputs, "input must end in ", inputs, " channels, not be ", input.sizes());
  const int64_t padded = round_up(inputs, kTileColumns);
  const auto* weights = reinterpret_cast<const TapPair*>(data_of<int8_t>(
      weight, "weight", {padded / kTileColumns, ceil_div(volume(g.kernel), 2), int64_t(sizeof(TapPair))}));
  const Channels channels = channels_of(weight_sums, scales, bias, padded);
  Output output(output_shape(g, kernel.size(), inputs), PQ_EPILOGUE);
  const auto run = [=](const Activations& pixels, const Geometry& part, const Channels& own, const Epilogue& epilogue) {
    depthwise_convolution(pixels, part, weights, own, epilogue);
  };
  if (!output.empty())
    convolve(input, zero_point, word_qparams, g, {run, channels, padded, weight.numel()}, output.epilogue);
  return output.result();
}

}  // namespace pq::ops
