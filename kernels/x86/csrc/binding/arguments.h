// Checks torch's arguments and turns them into what the drivers take. Uses only torch's stable ABI.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <cmath>
#include <map>
#include <optional>
#include <sstream>
#include <string_view>

#include "../drivers/drivers.h"

// The trailing arguments of every op that has an epilogue.
#define PQ_EPILOGUE_PARAMETERS                                                                                   \
  const std::optional<Tensor>& residual, Floats residual_qparams, std::string_view activation, double slope, \
      Floats clamp, Floats output_qparams
#define PQ_EPILOGUE residual, residual_qparams, activation, slope, clamp, output_qparams

namespace pq {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Ints = torch::headeronly::HeaderOnlyArrayRef<int64_t>;
using Floats = torch::headeronly::HeaderOnlyArrayRef<double>;
using Shape = std::vector<int64_t>;

inline std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (size_t i = 0; i < shape.size(); ++i) stream << (i ? ", " : "") << shape[i];
  return stream << ']';
}

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (condition) return;
  std::ostringstream text;
  ((text << "pt2e_quant's x86 kernel: ") << ... << message);
  throw std::runtime_error(text.str());
}

inline Shape shape_of(const Tensor& tensor) { return tensor.sizes().vec(); }

template <class T>
constexpr ScalarType kTypeOf = torch::headeronly::CppTypeToScalarType<T>::value;

template <class T>
T* data_of(const Tensor& tensor, const char* name) {
  require(tensor.is_cpu(), name, " must be on the CPU");
  require(tensor.scalar_type() == kTypeOf<T>, name, " must have dtype ", kTypeOf<T>, ", not ", tensor.scalar_type());
  require(tensor.is_contiguous(), name, " must be contiguous; call .contiguous() on it");
  return static_cast<T*>(tensor.data_ptr());
}

template <class T>
T* data_of(const Tensor& tensor, const char* name, const Shape& shape) {
  const Shape actual = shape_of(tensor);
  require(actual == shape, name, " must have shape ", shape, ", not ", actual);
  return data_of<T>(tensor, name);
}

inline Tensor allocate(const Shape& shape, ScalarType dtype) {
  Shape strides(shape.size(), 1);
  for (size_t i = shape.size(); i-- > 1;) strides[i - 1] = strides[i] * std::max<int64_t>(shape[i], 1);
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(
      shape.size(), shape.data(), strides.data(),
      dtype == ScalarType::Byte ? aoti_torch_dtype_uint8() : aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, &handle));
  return Tensor(handle);
}

// `qparams` is [scale, zero point] for a uint8 tensor, and empty for a float one.
inline Matrix with_qparams(Matrix floats, Floats qparams, const char* name) {
  if (qparams.empty()) return floats;
  require(qparams.size() == 2 && qparams[0] > 0 && std::isfinite(qparams[0]) && qparams[1] >= 0 && qparams[1] <= 255,
          name, " needs a positive scale and a zero point from 0 to 255");
  return {floats.data, floats.stride, true, float(qparams[0]), int32_t(qparams[1])};
}

inline Matrix matrix_of(const Tensor& tensor, Floats qparams, const char* name) {
  void* data = qparams.empty() ? static_cast<void*>(data_of<float>(tensor, name)) : data_of<uint8_t>(tensor, name);
  return with_qparams({data, tensor.dim() ? tensor.size(tensor.dim() - 1) : 1}, qparams, name);
}

inline Activation activation_named(std::string_view name) {
  using enum Activation;
  static const std::map<std::string_view, Activation> known{
      {"none", kNone}, {"gelu", kGelu},           {"gelu_tanh", kGeluTanh},      {"silu", kSilu},           {"sigmoid", kSigmoid},
      {"tanh", kTanh}, {"hardswish", kHardswish}, {"hardsigmoid", kHardsigmoid}, {"leaky_relu", kLeakyRelu}};
  require(known.contains(name), "there is no activation '", name, "'");
  return known.at(name);
}

// A new tensor, and the epilogue that fills it.
struct Output {
  Tensor tensor;
  Epilogue epilogue;

  Output(const Shape& shape, PQ_EPILOGUE_PARAMETERS)
      : tensor(allocate(shape, output_qparams.empty() ? ScalarType::Float : ScalarType::Byte)) {
    require(clamp.empty() || clamp.size() == 2, "clamp must be [low, high], or empty");
    epilogue = {matrix_of(tensor, output_qparams, "the output"), {}, activation_named(activation), float(slope),
                clamp.empty() ? -INFINITY : float(clamp[0]), clamp.empty() ? INFINITY : float(clamp[1])};
    if (residual) {
      require(shape_of(*residual) == shape, "residual must have shape ", shape, ", not ", shape_of(*residual));
      epilogue.residual = matrix_of(*residual, residual_qparams, "residual");
    }
  }

  bool empty() const { return tensor.numel() == 0; }
};

// The geometry of a channels-last input, before any window is set.
inline Geometry images_of(const Tensor& input, size_t dimensions) {
  const Shape shape = shape_of(input);
  require(dimensions >= 1 && dimensions <= 3, "windows have 1 to 3 dimensions, not ", dimensions);
  require(shape.size() == dimensions + 2, "input must be [batch, ", dimensions, " sizes, channels], not ", shape);
  Geometry g{.batch = shape.front(), .channels = shape.back()};
  std::copy(shape.begin() + 1, shape.end() - 1, g.input.end() - dimensions);
  require(g.channels > 0 && volume(g.input) > 0, "input has empty images: ", shape);
  return g;
}

// `padding` lists what goes before each axis, then what goes after each.
inline Geometry window_of(const Tensor& input, Ints kernel, Ints stride, Ints padding, Ints dilation, bool ceil_mode = false) {
  constexpr int64_t kLargest = 1 << 20;
  const size_t dimensions = kernel.size();
  Geometry g = images_of(input, dimensions);
  require(stride.size() == dimensions && dilation.size() == dimensions && padding.size() == 2 * dimensions,
          "stride and dilation need one value per axis of the kernel, and padding two");
  for (size_t i = 0, axis = 3 - dimensions; i < dimensions; ++i, ++axis) {
    const int64_t before = padding[i], after = padding[dimensions + i];
    require(std::min({kernel[i], stride[i], dilation[i], before + 1, after + 1}) > 0 &&
                std::max({kernel[i], stride[i], dilation[i], before, after}) <= kLargest,
            "kernel, stride and dilation must be from 1, and padding from 0, to ", kLargest);
    const int64_t room = g.input[axis] + before + after - (kernel[i] - 1) * dilation[i] - 1 + (ceil_mode ? stride[i] - 1 : 0);
    require(room >= 0, "the kernel is larger than the padded input ", shape_of(input));
    g.kernel[axis] = kernel[i], g.stride[axis] = stride[i], g.dilation[axis] = dilation[i], g.padding[axis] = before;
    g.output[axis] = room / stride[i] + 1;
    if (ceil_mode && room / stride[i] * stride[i] >= g.input[axis] + before) --g.output[axis];
  }
  return g;
}

inline Shape output_shape(const Geometry& g, size_t dimensions, int64_t channels) {
  Shape shape{g.batch};
  shape.insert(shape.end(), g.output.end() - dimensions, g.output.end());
  shape.push_back(channels);
  return shape;
}

}  // namespace pq
