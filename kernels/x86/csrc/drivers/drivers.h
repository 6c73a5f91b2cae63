// Whole operators on raw memory. Drivers tile and thread the work; callers have checked the arguments.
#pragma once

#include <array>
#include <cmath>
#include <optional>
#include <variant>

#include "runtime.h"

namespace pq {

using Extent = std::array<int64_t, 3>;  // depth, height, width; fewer dimensions lead with ones

constexpr int64_t volume(const Extent& extent) { return extent[0] * extent[1] * extent[2]; }

// A window that slides over channels-last images. A linear layer is a batch of one-pixel images.
struct Geometry {
  int64_t batch = 1, channels = 1;
  Extent input{1, 1, 1}, output{1, 1, 1};
  Extent kernel{1, 1, 1}, stride{1, 1, 1}, dilation{1, 1, 1};
  Extent padding{0, 0, 0};  // before the first pixel

  bool is_pointwise() const { return volume(kernel) == 1 && volume(stride) == 1 && input == output; }
};

// uint8 activations. Quantized on the fly, each image has its own parameters.
struct Activations {
  const uint8_t* data;
  int32_t zero_point;
  const RowQParams* per_image;  // null if static: the static scale is part of the weights' scales

  int32_t zero_point_of(int64_t image) const { return per_image ? per_image[image].zero_point : zero_point; }
};

// One value per output channel. Each group's channels are padded to whole panels.
struct Channels {
  const int32_t* weight_sums;
  const float* scales;
  const float* bias;
};

// Scaling for a tile whose columns are all alike.
inline Scaling row_scaling(const float* rows, bool floats) {
  static constexpr auto kOnes = [] {
    std::array<float, kTileColumns> ones;
    ones.fill(1);
    return ones;
  }();
  static constexpr float kZeros[kTileColumns] = {};
  return {kOnes.data(), kZeros, rows, floats};
}

constexpr int element_bytes(const Matrix& matrix) { return matrix.quantized ? 1 : sizeof(float); }

inline bool only_stores_floats(const Epilogue& e) {
  return !e.output.quantized && !e.residual.data && e.activation == Activation::kNone && e.low == -INFINITY &&
         e.high == INFINITY;
}

// The matrix that starts so many elements later.
inline Matrix advanced(Matrix matrix, int64_t elements) {
  if (matrix.data) matrix.data = static_cast<char*>(matrix.data) + elements * element_bytes(matrix);
  return matrix;
}

inline Epilogue advanced(Epilogue epilogue, int64_t elements) {
  epilogue.output = advanced(epilogue.output, elements), epilogue.residual = advanced(epilogue.residual, elements);
  return epilogue;
}

inline Footprint footprint(const Matrix& matrix, const Region& region) {
  if (!matrix.data) return {};
  const int size = element_bytes(matrix);
  return {static_cast<char*>(matrix.data) + (region.row * matrix.stride + region.column) * size, matrix.stride * size,
          region.columns * size};
}

inline Matrix from_row(const Matrix& matrix, int64_t row) { return advanced(matrix, row * matrix.stride); }

inline Epilogue from_row(Epilogue epilogue, int64_t row) {
  epilogue.output = from_row(epilogue.output, row), epilogue.residual = from_row(epilogue.residual, row);
  return epilogue;
}

struct PackedWeights {
  const int8_t* data;  // for each group, laid out as Panels describes
  const Limits* limits;
  Channels channels;
  int64_t groups, outputs_per_group, chunks;
};

// Rows of floats, with the norm or the gate that they pass through first, if any.
struct FloatRows {
  Matrix values;
  int64_t count, size;
  std::optional<Norm> norm;
  Activation gate = Activation::kNone;
  Matrix gated;                      // what the gate's activation multiplies
  const int32_t* sources = nullptr;  // if given, the row of `values` that each one comes from, or -1 for zeros

  bool has_prologue() const { return norm || gated.data || sources; }
  // The results are valid until this thread's next call. With a prologue, the rows have no gaps.
  Dwords rows(int64_t first, int64_t so_many) const;
  const float* row(int64_t index) const { return static_cast<const float*>(rows(index, 1).data); }
};

// Writes the rows as bytes, or as floats, which are filled with zeros up to the next row.
void store_rows(const FloatRows& input, const Matrix& output);

// Copies the rows of bytes that `sources` lists. -1 gives a row of the zero point.
void gather_rows(const Matrix& input, const int32_t* sources, int64_t count, uint8_t* output);

// Quantizes each row, or image, to its own range. The result is valid until this thread's next call.
Activations quantize_rows(const FloatRows& input);

void convolution(const Activations& input, const Geometry& geometry, const PackedWeights& weights,
                 const Epilogue& epilogue);

// The way that serves any geometry.
void tiled_convolution(const Activations& input, const Geometry& geometry, const PackedWeights& weights,
                       const Epilogue& epilogue);

bool suits_sliding(const Geometry& geometry, const PackedWeights& weights);
void sliding_convolution(const Activations& input, const Geometry& geometry, const PackedWeights& weights,
                         const Epilogue& epilogue);

// Returns false, having done nothing, unless the image is large, and has few channels on either side.
bool narrow_convolution(const Activations& input, const Geometry& geometry, const PackedWeights& weights,
                        const Epilogue& epilogue);

// Two linear layers, whose inputs are quantized row by row. `between` has no output and no residual.
void mlp(const FloatRows& input, const PackedWeights& first, Epilogue between, const PackedWeights& second,
         const Epilogue& epilogue);

// Any driver of a layer with int8 weights, on other activations, scales and biases.
using Layer = std::function<void(const Activations&, const Geometry&, const Channels&, const Epilogue&)>;

struct WordLayer {
  Layer run;
  Channels channels;
  int64_t padded_outputs, weight_bytes;
  std::optional<PackedWeights> matrix;  // unless it is depthwise
  bool tries_winograd = false;
};

// Returns false, having done nothing, unless the CPU lacks VNNI and the layer gains. Only a linear layer has a
// prologue.
bool word_gemm(const FloatRows& input, const WordQParams& parameters, const Geometry& geometry,
               const PackedWeights& weights, const Epilogue& epilogue);

// Quantizes the input's rows, which are its pixels, to 16 bits. It tries word_gemm, or runs the layer on each byte.
void multiply_words(const FloatRows& input, const WordQParams& parameters, const Geometry& geometry,
                    const WordLayer& layer, const Epilogue& epilogue);

// Returns false, having done nothing, unless the input is one or two rows.
bool streamed_linear(const Activations& input, const Geometry& geometry, const PackedWeights& weights,
                     const Epilogue& epilogue);

// Returns false, having done nothing, unless the CPU has AMX and the layer gains from it.
bool amx_convolution(const Activations& input, const Geometry& geometry, const PackedWeights& weights,
                     const Epilogue& epilogue);

using WeightKey = std::array<int64_t, 2>;  // a digest of the weights

bool suits_winograd(const Geometry& geometry, const PackedWeights& weights);
void winograd_convolution(const Activations& input, const Geometry& geometry, const PackedWeights& weights,
                          const WeightKey& key, const Epilogue& epilogue);
void free_derived_weights(const WeightKey& key);

// `weights` is [tile of channels][pair of taps].
void depthwise_convolution(const Activations& input, const Geometry& geometry, const TapPair* weights,
                           const Channels& channels, const Epilogue& epilogue);

// Returns false, having done nothing, unless the window is one of the usual squares.
bool depthwise_along_lines(const Activations& input, const Geometry& geometry, const TapPair* weights,
                           const Channels& channels, const Epilogue& epilogue);

// A matrix of low-bit weights. `panel` describes the first of its panels, which follow each other.
struct GroupedWeights {
  GroupedPanel panel;
  const float* scales;  // for each output, on top of those of its groups and of its weight sum
  const float* bias;
  int64_t inputs, outputs;

  GroupedPanel panel_at(int64_t index) const {
    const int64_t scale_bytes = panel.groups * kPanel * (panel.bfloat16 ? 2 : 4);
    GroupedPanel result = panel;
    result.codes += index * panel.blocks * panel.bits * kPlaneBytes;
    result.scales = static_cast<const char*>(panel.scales) + index * scale_bytes;
    if (panel.zeros) result.zeros = static_cast<const char*>(panel.zeros) + index * scale_bytes;
    result.weight_sums += index * kPanel;
    return result;
  }
};

// With `quantize_input`, each row is quantized to int8 and multiplied in integers.
void grouped_linear(const FloatRows& input, bool quantize_input, const GroupedWeights& weights,
                    const Epilogue& epilogue);

struct Indices {
  const void* data;
  int64_t count;
  bool are_narrow;  // int32, not int64

  int64_t operator[](int64_t i) const {
    return are_narrow ? static_cast<const int32_t*>(data)[i] : static_cast<const int64_t*>(data)[i];
  }
};

struct Int8Table {
  const int8_t* codes;
  bool is_packed;  // as Panels describes, and not row by row
  const float* scales;
  int64_t rows, size;
};

// They throw std::out_of_range for an index that the table lacks.
void lookup(const Indices& indices, const Int8Table& table, float* output);
void lookup(const Indices& indices, const GroupedWeights& table, float* output);

// Each row's matrix in a stack of `count`, with so many outputs each. A row with any other number gives zeros.
struct Routes {
  std::optional<Indices> experts;  // without them, the rows meet the matrices in turn
  int64_t count, outputs;
};

void experts(const FloatRows& input, const Routes& routes, bool quantize_input, const GroupedWeights& weights,
             float* output);
void experts(const FloatRows& input, const Routes& routes, const PackedWeights& weights, float* output);

enum class Cell { kLstm, kGru, kTanh, kRelu };

struct Recurrence {
  Cell cell;
  int64_t steps, batch, hidden;
  bool reverse;
  const float* from_input;  // [step][batch][gates * hidden]
  const float* first_output;
  GroupedWeights weights;
};

// Writes [step][batch][hidden]. An LSTM updates `memory` in place, and may project its outputs to fewer.
void recurrent(const Recurrence& recurrence, const GroupedWeights* projection, float* memory, float* output);

// `a` is [batch][rows][depth] and `b` is [batch][depth][columns], both quantized.
void batched_matmul(const Matrix& a, const Matrix& b, int64_t batch, int64_t rows, int64_t depth, int64_t columns,
                    const Epilogue& epilogue);

// A [batch][head][token][feature] tensor whose features are adjacent. `values.stride` is that of the tokens.
struct Heads {
  Matrix values;
  int64_t batch_stride, head_stride;

  template <class T>
  const T* row(int64_t batch, int64_t head, int64_t token) const {
    return static_cast<const T*>(values.data) + batch * batch_stride + head * head_stride + token * values.stride;
  }
};

struct Attention {
  int64_t batch, query_heads, key_heads, queries, keys, features, value_features;
  Heads query, key, value;  // all floats, or all quantized
  Heads mask;               // absent, floats, or bools if it is marked as quantized; its features are the keys
  bool causal;
  bool skip_masked_keys;  // whether to look for the last key that the mask lets through
  float scale;
  bool may_round;  // floats to 16 bits
  Heads bias;      // absent, or floats that are added to a mask of floats

  MaskRow mask_row(int64_t sequence, int64_t head, int64_t token) const {
    if (!mask.values.data) return {};
    if (mask.values.quantized) return {nullptr, mask.row<uint8_t>(sequence, head, token)};
    return {mask.row<float>(sequence, head, token), nullptr};
  }
  // The sums of the mask's and the bias's rows, without gaps. They are valid until this thread's next call.
  const float* biased_rows(int64_t sequence, int64_t head, int64_t first, int count) const;
};

constexpr float kHidden = -1e30f;  // a mask that adds so little hides its key

// The output is [batch][query][head][value feature].
void attention(const Attention& problem, const Epilogue& epilogue);

// The same in 16 bits. Returns false, having done nothing, for floats that must not be rounded or gain nothing from it.
bool blocked_attention(const Attention& problem, const Epilogue& epilogue);

// One layer of a KV cache, whose widths are padded to whole panels. Integers come in pairs along the summed axis, and
// floats alone. Memory past the filled tokens may hold anything.
struct CacheLayer {
  int64_t element_bytes;    // int8, int16 or float
  int64_t past, capacity;   // how many tokens are filled, and how many fit: whole panels
  void* keys;               // [batch][head][token / 16][pair of features][token % 16]
  void* values;             // [batch][head][pair of tokens][feature]
  float* scales;            // [batch][head][of keys, of values][token]
  const uint8_t* unpadded;  // null, or [batch][token]
  int64_t unpadded_stride;
};

struct CachedAttention {
  int64_t batch, query_heads, key_heads, queries, keys, features, value_features;  // `keys` counts the new ones
  Heads query, key, value;                                                         // floats
  Heads bias;      // absent, or its features are all keys
  Heads cos, sin;  // rotate the first `angles` features of queries and keys
  int64_t angles;
  const float* sinks;  // null, or for each query head a score that has no value
  bool causal;
  int64_t window;  // 0 has no limit
  float scale, softcap;
  float* output;  // [batch][query][head][value feature]
};

void cached_attention(const CachedAttention& problem, const CacheLayer& cache);

void max_pool(const Matrix& input, const Geometry& geometry, void* output);

enum class Divisor { kPixelsInImage, kPixelsWithPadding, kAdaptiveWindow };
void average_pool(const Matrix& input, const Geometry& geometry, Divisor divisor, const Epilogue& epilogue);

void pointwise(const Matrix& input, int64_t size, const Epilogue& epilogue);

// Its values are numbered: the inputs, then the numbers, and then each step's result. The last is the formula's.
struct Formula {
  struct Input {
    const void* data;
    bool is_mask;                  // bools, not floats
    std::vector<int64_t> strides;  // in elements, along each axis of the shape
  };
  using Operation = std::variant<Arithmetic, Activation>;  // an activation's second operand is its slope
  struct Step {
    Operation operation;
    std::array<int64_t, 3> operands;
  };

  std::vector<int64_t> shape;
  std::vector<Input> inputs;
  std::vector<float> numbers;
  std::vector<Step> steps;
};

void evaluate(const Formula& formula, const Epilogue& epilogue);

// Along the middle axis of [matrices][rows][columns] floats.
enum class Reduction { kSum, kMean, kNorm };
void reduce(const float* input, int64_t matrices, int64_t rows, int64_t columns, Reduction reduction, float* output);

// Scales and shifts the columns of float matrices that stand side by side. Each is as wide as its stride.
void affine(const std::vector<Matrix>& parts, int64_t rows, const Channels& channels, const Epilogue& epilogue);

// Multiplies images by a factor for each of an image's channels, or else for each pixel.
void gate(const Matrix& input, int64_t images, int64_t pixels, const float* factors, bool by_channel,
          const Epilogue& epilogue);

// The input is floats. The norm centers.
void group_norm(const Matrix& input, int64_t images, int64_t pixels, int64_t groups, const Norm& norm,
                const Epilogue& epilogue);

struct Axis {
  int64_t size, source, target;  // the strides are in bytes
};

struct Copy {
  const uint8_t* source;
  uint8_t* target;
  int64_t element_bytes;
  std::vector<Axis> axes;  // in the order of the target's memory. None is empty.
};

void copy(const std::vector<Copy>& copies);

enum class Interpolation { kNearest, kNearestExact, kBilinear, kBilinearAtCorners };

struct Resizing {
  Geometry geometry;  // of two dimensions
  Interpolation mode;
  std::array<float, 3> steps;  // in the input, from one pixel of the output to the next
};

void resize_to_nearest(const Matrix& input, const Resizing& resizing, void* output);
void resize_bilinearly(const Matrix& input, const Resizing& resizing, const Epilogue& epilogue);

struct Gathering {
  std::vector<int64_t> shape, input_strides, index_strides;  // the shape is that of the indices, and is not empty
  const float* input;
  const int64_t* indices;
  int64_t columns;  // of the input
};

void gather_columns(const Gathering& gathering, float* output);

struct GridSampling {
  int64_t images, height, width, channels, points;  // for each image
  const float* input;
  std::array<int64_t, 3> strides;  // of its images, lines and pixels
  const float* grid;               // [image][point][x, y], from -1 to 1
  bool at_corners;
};

void sample_grid(const GridSampling& sampling, float* output);

// Along the middle axis of [matrices][rows][columns] floats.
void softmax_columns(const float* input, int64_t matrices, int64_t rows, int64_t columns, float* output);

// Along rows of floats that are as wide as their stride.
void softmax(const Matrix& input, int64_t rows, const Epilogue& epilogue);

// Turns floats of [image][channel][pixel] into bytes of [image][pixel][channel].
void quantize_planes(const Matrix& input, int64_t images, int64_t channels, int64_t pixels, const Epilogue& epilogue);

}  // namespace pq
