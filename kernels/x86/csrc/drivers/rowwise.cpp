#include "rowwise.h"

#include <bit>
#include <cmath>
#include <map>
#include <numeric>
#include <stdexcept>

#include "runtime.h"

namespace pq {
namespace {

using Operand = Rowwise::Operand;
using std::uint16_t, std::uint32_t;
using enum Rowwise::Type;

template <auto kFunction>
void each(const RowOperands& row) {
  const auto [output, a, b, outputs, size] = row;
  for (int64_t i = 0; i < size; ++i) output[i] = kFunction(a[i], b[i]);
}

template <Activation kActivation>
void activate(const RowOperands& row) {
  const Epilogue epilogue{{row.output}, {}, kActivation, 0, -INFINITY, INFINITY};
  microkernels().pointwise({const_cast<float*>(row.a)}, epilogue, 0, row.size);
}

void dot(const RowOperands& row) { microkernels().dot_products(row.a, {row.b, 0}, 1, row.size, {}, row.output); }

void softmax(const RowOperands& row) {
  const float largest = *std::max_element(row.a, row.a + row.size);
  double sum = 0;
  for (int64_t i = 0; i < row.size; ++i) sum += row.output[i] = std::exp(row.a[i] - largest);
  for (int64_t i = 0; i < row.size; ++i) row.output[i] /= float(sum);
}

// The largest come first, and a NaN before them, as in torch.
template <bool kIndices>
void top(const RowOperands& row) {
  thread_local Scratch<int32_t> scratch;
  int32_t* const order = scratch.reserve(row.size);
  std::iota(order, order + row.size, 0);
  std::partial_sort(order, order + row.outputs, order + row.size, [a = row.a](int32_t i, int32_t j) {
    return a[i] > a[j] || (std::isnan(a[i]) && !std::isnan(a[j]));
  });
  for (int64_t i = 0; i < row.outputs; ++i) row.output[i] = kIndices ? order[i] : row.a[order[i]];
}

uint16_t to_bfloat16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T>
T& element(const Operand& x, int64_t start, int64_t i) {
  return static_cast<T*>(x.data)[start + i * x.stride];
}

bool is_plain(const Operand& x) { return x.type == kFloat && (x.stride == 1 || x.size == 1); }

const float* read(const Operand& x, int64_t start, float* floats) {
  if (is_plain(x)) return &element<float>(x, start, 0);
  for (int64_t i = 0; i < x.size; ++i) {
    floats[i] = x.type == kFloat   ? element<float>(x, start, i)
                : x.type == kInt64 ? float(element<int64_t>(x, start, i))
                                   : std::bit_cast<float>(uint32_t(element<uint16_t>(x, start, i)) << 16);
  }
  return floats;
}

void write(const Operand& x, int64_t start, const float* floats) {
  for (int64_t i = 0; i < x.size; ++i) {
    if (x.type == kFloat) element<float>(x, start, i) = floats[i];
    if (x.type == kInt64) element<int64_t>(x, start, i) = floats[i];
    if (x.type == kBfloat16) element<uint16_t>(x, start, i) = to_bfloat16(floats[i]);
  }
}

struct Walk {
  RowFunction function;
  const Rowwise& p;
  float* spare;  // for a row of each operand

  void from(int axis, int64_t output, int64_t a, int64_t b) const {
    if (axis < p.axes) {
      for (int64_t i = 0; i < p.sizes[axis]; ++i)
        from(axis + 1, output + i * p.output.strides[axis], a + i * p.a.strides[axis], b + i * p.b.strides[axis]);
      return;
    }
    float* const result = is_plain(p.output) ? &element<float>(p.output, output, 0) : spare + p.a.size + p.b.size;
    function({result, read(p.a, a, spare), read(p.b, b, spare + p.a.size), p.output.size, p.a.size});
    if (!is_plain(p.output)) write(p.output, output, result);
  }
};

}  // namespace

RowFunction row_function_named(std::string_view name) {
  static const std::map<std::string_view, RowFunction> functions{
      {"copy", each<[](float a, float) { return a; }>},
      {"add", each<[](float a, float b) { return a + b; }>},
      {"sub", each<[](float a, float b) { return a - b; }>},
      {"mul", each<[](float a, float b) { return a * b; }>},
      {"div", each<[](float a, float b) { return a / b; }>},
      {"neg", each<[](float a, float) { return -a; }>},
      {"relu", each<[](float a, float) { return a < 0 ? 0 : a; }>},
      {"sqrt", each<[](float a, float) { return std::sqrt(a); }>},
      {"rsqrt", each<[](float a, float) { return 1 / std::sqrt(a); }>},
      {"cos", each<[](float a, float) { return std::cos(a); }>},
      {"sin", each<[](float a, float) { return std::sin(a); }>},
      {"silu", activate<Activation::kSilu>},
      {"sigmoid", activate<Activation::kSigmoid>},
      {"tanh", activate<Activation::kTanh>},
      {"gelu_none", activate<Activation::kGelu>},
      {"gelu_tanh", activate<Activation::kGeluTanh>},
      {"dot", dot},
      {"softmax", softmax},
      {"top_values", top<false>},
      {"top_indices", top<true>}};
  return functions.contains(name) ? functions.at(name) : nullptr;
}

void rowwise(RowFunction function, const Rowwise& p) {
  thread_local Scratch<float> scratch;
  Walk{function, p, scratch.reserve(p.a.size + p.b.size + p.output.size)}.from(0, 0, 0, 0);
}

void gather(const Gather& p) {
  for (int64_t i = 0; i < p.count; ++i) {
    const int64_t row = p.indices[i] + (p.wraps && p.indices[i] < 0 ? p.rows : 0);
    if (row < 0 || row >= p.rows) throw std::out_of_range("index out of range");
    std::memcpy(p.output + i * p.row_bytes, p.table + row * p.row_bytes, p.row_bytes);
  }
}

}  // namespace pq
