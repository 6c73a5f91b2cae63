// The table of microkernels, and the memory layouts that they share with the drivers.
// Microkernels are stateless, allocate nothing and start no thread.
#pragma once

#include <cstddef>
#include <cstdint>

namespace pq {

using std::int16_t, std::int32_t, std::int64_t, std::int8_t, std::size_t, std::uint8_t;

constexpr int kPanel = 16;  // output channels that are packed together
constexpr int kChunk = 16;  // input channels that are packed together
constexpr int kChunkBytes = kPanel * kChunk;
constexpr int kSteps = kChunk / 4;  // a step is four input channels
constexpr int kStepBytes = kChunkBytes / kSteps;
constexpr int kTileRows = 64;
constexpr int kTilePanels = 4;
constexpr int kTileColumns = kTilePanels * kPanel;

// One or two rows are bound by memory, which delivers a fifth more to several distant streams than to one.
constexpr int kStreams = kTilePanels;
constexpr int kStreamedRows = 4;  // so many rows of int8 still gain from streams, if the weights must be unpacked

constexpr int kBlock = 32;                        // input channels of low-bit weights that are packed together
constexpr int kPlaneBytes = kPanel * kBlock / 8;  // one bit of each weight of a block

// Sums on their way to the epilogue. A tile stays in the L1 cache.
union alignas(64) Tile {
  int32_t sums[kTileRows][kTileColumns];
  float floats[kTileRows][kTileColumns];
};

// How large activations may be for a chunk's byte products to fit in 16 bits.
struct Limits {
  uint8_t four_steps, two_steps, one_step;  // the largest byte, when so many steps are summed
  uint8_t unused;                           // saved weights have it
};

// Adjacent panels of a packed int8 matrix.
struct Panels {
  const int8_t* weights;  // [panel][chunk][4 steps][16 output channels][4 input channels]
  const Limits* limits;   // [panel][chunk]
  int64_t chunks;
  int columns;
  int turn, turns;  // so many tiles of rows pass over these panels, and meanwhile fetch those that follow
};

// What a code stands for, if it is no float with so many bits of mantissa. The last two are tables of 16 values.
constexpr int kInteger = -1, kLut4 = -2, kNf4 = -3;
// lut4's values, counted from the lowest, so that they multiply as 6-bit codes do.
constexpr int kLut4Zero = 32, kLut4Bits = 6;
constexpr uint8_t kLut4Values[16] = {0, 6, 11, 16, 20, 23, 26, 29, 32, 35, 38, 41, 45, 49, 54, 60};
constexpr float kNf4Values[16] = {-1.f,
                                  -0.6961928009986877f,
                                  -0.5250730514526367f,
                                  -0.39491748809814453f,
                                  -0.28444138169288635f,
                                  -0.18477343022823334f,
                                  -0.09105003625154495f,
                                  0.f,
                                  0.07958029955625534f,
                                  0.16093020141124725f,
                                  0.24611230194568634f,
                                  0.33791524171829224f,
                                  0.44070982933044434f,
                                  0.5626170039176941f,
                                  0.7229568362236023f,
                                  1.f};

// One panel of weights of 1 to 8 bits, in groups: weight = (number(code) - zero) * scale of its group.
//
// Unpacked, a block is [8 steps][16 output channels][4 input channels] bytes. Packed, its codes are cut into
// planes of 4, 2 and 1 bits, lowest bits first. A plane of w bits has w slices of 64 bytes, and each byte holds
// 8 / w consecutive steps, lowest first. 8-bit codes are stored whole, with their top bit flipped.
struct GroupedPanel {
  const uint8_t* codes;  // [block][bits * kPlaneBytes]
  int bits;
  int mantissa_bits;  // or kInteger, kLut4 or kNf4
  int64_t blocks, groups;
  int64_t blocks_per_group;  // 0 for groups of half a block, which take only float activations
  const void* scales;        // [group][16], as bfloat16 or float
  const void* zeros;         // the same, or null if `zero` serves all groups
  bool bfloat16;
  float zero;
  const float* weight_sums;  // [16]
};

constexpr int kBandRows = 12;

// One block of each of a band of rows of int8 activations, for grouped weights.
struct alignas(64) RowBlock {
  int8_t bytes[kBandRows][kBlock];
  int32_t offsets[kBandRows];     // -zero * the sum of the bytes
  float scales[kBandRows];        // for lut4 weights only. With others, a row has one scale and one zero point.
  int8_t zero_points[kBandRows];  // in the first block only
};

// A matrix of 32-bit elements: floats, or pairs of int16 that are adjacent in the summed axis.
struct Dwords {
  const void* data;
  int64_t stride;
  int64_t panel_stride = kPanel;  // from one panel of columns to the next
};

struct GemmSize {
  int rows;
  int64_t depth, columns;
};

// What is added to a row of attention scores: floats, minus infinity where a bool is false, or nothing.
struct MaskRow {
  const float* floats;
  const uint8_t* bools;
};

constexpr int kKeyBlock = 256;       // cached keys that share a softmax
constexpr int kLargestValue = 4095;  // of cached values. A 32-bit sum leaves the other bits to their weights.

// How a query's products with a block of cached keys become scores: cap(product * scales) + bias.
struct ScoreRow {
  int64_t count, first_seen, seen;  // of the keys
  bool integers;
  float scale, softcap;                    // a cap of 0 is none
  const float *key_scales, *value_scales;  // readable for whole panels
  const float* bias;                       // may be null
  const uint8_t* unpadded;                 // may be null
};

// The largest score, the sum of exp(score - peak), and what a weight of 1 stands for.
struct Softmax {
  float peak, total, step;
};

// A query's attention to some of the keys. Its values, which are not yet divided by the total, follow it in memory.
struct alignas(64) Partial {
  float peak, total;  // the largest score, and the sum of exp(score - peak)
};

// Rows of uint8 activations, in pieces: piece p of row r starts at starts[p * stride + r] + offset.
// A piece is readable for a whole number of the kernel's `piece_unit`.
struct Rows {
  const uint8_t* const* starts;
  int64_t stride, offset, pieces, piece_bytes;
  int count;
};

constexpr int kFloorUnit = 8;  // floors in this unit are so small that no weights can overflow them

// One chunk of each of a tile's rows. An activation is its byte plus the floor of its column.
struct alignas(64) RowChunk {
  uint8_t bytes[kTileRows][kChunk];
  uint8_t floors[kChunk];
  uint8_t peaks[kChunk], peak;  // the largest byte of each column, and of all
};

// The lines of a matrix that a tile's epilogue will touch. Fetched during the product, they do not stall it.
struct Footprint {
  const char* first = nullptr;
  int64_t stride = 0;
  int bytes = 0;  // of a row

  __attribute__((always_inline)) void fetch(int64_t row, int rows) const {
    for (int at = 0; at < bytes; at += 64) {
      for (int r = 0; r < rows; ++r) __builtin_prefetch(first + (row + r) * stride + at, 0, 2);
    }
  }
};

struct TileRows : Rows {
  const RowChunk* chunks;  // null unless the kernel packs its rows
  bool has_floors;
  int32_t zero_point;
  const int32_t* zero_points;          // for each row, or null if `zero_point` serves all
  Footprint output, residual;          // that a kernel may prefetch
  const std::uint32_t* padded_pieces;  // null, or for each row a bit for each piece that holds only padding
  const int32_t* padding_sums;         // null if that is zeros, or else its product: [piece][kTileColumns]
};

constexpr int kGroupedRows = 11 * kBandRows;

// At most kGroupedRows rows, for grouped weights.
struct GroupedRows {
  const RowBlock* bands;  // [band][block]
  int count;
  Footprint output, residual;  // that the kernel prefetches
};

// Memory that a later call will read. Each round of a microkernel's loop fetches a line, and moves on by `step`.
struct Prefetch {
  const int8_t* data = &kNothing;
  int64_t step = 0;

  static constexpr int8_t kNothing = 0;  // fetching an unmapped address would walk the page tables each time
};

// A row-major matrix of floats, or of uint8 values that stand for (value - zero_point) * scale.
struct Matrix {
  void* data = nullptr;
  int64_t stride = 0;  // in elements
  bool quantized = false;
  float scale = 1;
  int32_t zero_point = 0;
};

enum class Activation { kNone, kGelu, kGeluTanh, kSilu, kSigmoid, kTanh, kHardswish, kHardsigmoid, kLeakyRelu };

// The larger or smaller of two values is NaN if either is. kWhere takes a mask of zeros and other values first.
enum class Arithmetic { kAdd, kSubtract, kMultiply, kDivide, kMaximum, kMinimum, kAbsolute, kRoot, kWhere };

// output = clamp(activation(value + residual), low, high)
struct Epilogue {
  Matrix output;
  Matrix residual;  // absent if it has no data
  Activation activation;
  float slope, low, high;

  __attribute__((always_inline)) bool has_only_bytes() const {
    return output.quantized && (!residual.data || residual.quantized);
  }
  __attribute__((always_inline)) bool only_requantizes() const {
    return has_only_bytes() && activation == Activation::kNone;
  }
};

// (x - mean, if it centers) / sqrt(its mean square + epsilon) * weight + bias
struct Norm {
  bool centers;
  float epsilon;
  const float *weight, *bias;  // either may be null
};

// Runs of bytes. Run i starts at source + i * stride, or at source + offsets[i] if there are offsets.
struct Runs {
  const uint8_t* source;
  int64_t stride;
  uint8_t* target;
  int64_t target_stride, count, bytes;
  const int64_t* offsets = nullptr;
};

// Where a pixel of a resized image comes from, along one axis.
struct Blend {
  int32_t first, second;
  float weight;  // of the second
};

// A rectangle of the output.
struct Region {
  int64_t row, column;
  int rows, columns;
  const int64_t* row_offsets = nullptr;  // from `row`, for rows that are not adjacent
};

// value = sum * columns[column] * rows[row] + bias[column], all indexed from the region's corner.
struct Scaling {
  const float* columns;  // readable for whole panels, like the bias
  const float* bias;
  const float* rows;    // null stands for ones
  bool floats = false;  // whether the tile holds floats
};

// How a row was quantized on the fly.
struct RowQParams {
  float scale;
  int32_t zero_point;
};

constexpr int kRowsAtOnce = 4;  // that share the work of reducing vectors to numbers

// Static codes of up to 16 bits, without a sign.
struct WordQParams {
  float scale;
  int32_t zero_point, min, max;
};

// Two taps of kTileColumns channels of a depthwise convolution. A weight is 16 * high + low, with both within +-8.
struct TapPair {
  int8_t weights[2][2][kTileColumns];  // [lower or upper 8 of each 16 channels][high, low][4 * 8 channels][2 taps]
};

// Windows over channels-last pixels: tap t of pixel p starts at first + corners[p] + offsets[t].
// Each tap is readable for kTileColumns bytes.
struct Windows {
  const uint8_t* first;
  const int64_t *corners, *offsets;  // an odd last corner is repeated
  int pairs, pixels;                 // of taps, and of the output
};

// Square windows, of a size of 3, 5 or 7, that slide by 1 or 2 along lines of channels-last pixels.
struct Lines {
  int size, stride, dilation;    // only lines are dilated: a dilated line is several, which are interleaved
  const uint8_t* const* starts;  // of each line under the windows, or of a line of padding
  int64_t pixel_bytes, width;    // pixels outside the width are padding
  int64_t left, offset;          // the pixel, and the byte after it, where the first window starts
  int rows, pixels, channels;    // of the output
};

// Three padded lines of an image, each as [chunk of channels][pixel][16]. They are readable for whole fours of windows.
struct ChunkedLines {
  const uint8_t* starts[3];
  int64_t channels, chunk_bytes;
};

// An int8 GEMM kernel: its tile, how it takes its rows, and its functions. drivers/convolution.cpp reads only this.
struct GemmKernel {
  int tile_rows, tile_panels;  // at most a Tile's
  int row_unit;                // tiles share rows in multiples of this
  int piece_unit;              // of bytes, in which a piece of a row is read
  int64_t block_bytes;         // rows and weights of this size each stay in the L2 cache of the CPUs that run it
  bool hides_weights;          // whether the work on one whole tile hides the fetching of the next weights
  int skipping_rows;  // it skips a piece that holds only padding in each of so many adjacent rows, or never if 0
  int64_t least_winograd_matrix;  // from so many inputs times outputs on, Winograd beats it
  int64_t small_winograd_matrix;  // up to so many, Winograd does that on few patches too

  // Null if rows are read where they lie.
  void (*pack_rows)(Rows rows, bool floors, RowChunk* packed);
  // tile[r][n] = sum over k of (rows[r][k] - its zero point) * weight[n][k], where weight_sums[n] sums weight[n]
  void (*multiply)(const TileRows& rows, const Panels& panels, const int32_t* weight_sums, Tile& tile);
  // Null, or the same straight to the output, for any number of rows of one scale and an epilogue that only
  // requantizes. The region must list its rows.
  void (*multiply_to_bytes)(const TileRows& rows, const Panels& panels, const int32_t* weight_sums,
                            const Scaling& scaling, const Epilogue& epilogue, const Region& region);
  // The same for one row, which is readable for whole chunks, and panels that lie anywhere. No zero point is taken out.
  void (*multiply_streams)(const uint8_t* row, const int8_t* const (&panels)[kStreams], int64_t chunks, int32_t* sums);
  // Null, or `multiply` for rows of int16 that are readable for whole chunks. The tile gets floats.
  void (*multiply_word_rows)(Dwords rows, int count, const Panels& panels, const int32_t* weight_sums,
                             int32_t zero_point, Tile& tile);
};

// Rows of one head's queries, keys or values: floats, or uint8 values if `format` is quantized.
struct HeadRows {
  const void* const* starts;
  int64_t count, features;
  Matrix format;
};

constexpr int kWordUnit = 32;  // summed axes of 16-bit values are filled with zeros to a multiple of this: 64 bytes
constexpr int kMostBlockKeys = 256;  // so many weights of 15 bits times bytes fit in 32 bits

// The products of a tile of queries with a block of keys. A score is product * steps[row] + mask.
struct ScoreBlock {
  int32_t* products;  // rows are writable for a multiple of 4 of them, and for a multiple of kWordUnit keys
  int64_t stride;
  int rows, keys;
  const float* steps;  // not negative
  MaskRow mask;        // of the first row
  int64_t mask_stride;
  int64_t seen;  // row r sees only the first seen + r keys
};

// The softmax of each of a tile's rows, over the blocks so far. The weights of a block have a scale of their own.
struct alignas(64) RunningSoftmax {
  float peaks[kTileRows], totals[kTileRows];  // the largest score, and the sum of the weights
  float kept[kTileRows], added[kTileRows];    // the factors of the earlier blocks' sums, and of the last one's
};

// Attention in 16 bits, a block of keys at a time. drivers/blocked_attention.cpp reads only this.
//
// Both products take pairs of 16-bit values that are adjacent in the summed axis. These are int16 with int32 sums, or
// bfloat16 with float sums. With `depth` and `width` the features of keys and of values, rounded up to kWordUnit:
//   queries  [row][depth]
//   keys     [key / 16][depth / 2][key % 16][2]; the last key fills its panel
//   weights  [row][key], over the start of each row's products
//   values   [key / 2][width][2]
// All start at a cache line, and have memory for a multiple of 32 rows and keys. So each operand is whole tiles of
// 16 x 64 bytes, and `size` may be rounded up to those.
struct AttentionKernel {
  int tile_rows, row_unit;  // at most kTileRows, which tiles share in multiples of the unit
  int block_keys;           // a multiple of kWordUnit, up to kMostBlockKeys
  bool float_sums;

  // Each feature gets a step, which is what a 1 stands for. Keys come in whole panels, and values in whole kWordUnits.
  void (*pack_keys)(const HeadRows& keys, int32_t* packed, float* steps);
  void (*pack_values)(const HeadRows& values, int block_keys, int32_t* packed, float* steps);
  // Takes in the keys' steps and the scale, and gives each row a step: NaN unless it and the keys are finite.
  void (*pack_queries)(const HeadRows& queries, const float* key_steps, float scale, int32_t* packed, float* steps);
  // As multiply_pairs: queries times keys, and weights times values.
  void (*score)(Dwords queries, Dwords keys, GemmSize size, Prefetch next, void* output, int64_t output_stride);
  void (*mix)(Dwords weights, Dwords values, GemmSize size, Prefetch next, void* output, int64_t output_stride);
  // Replaces products by weights, and updates the softmax, which starts with the lowest float and with zeros.
  void (*weigh)(const ScoreBlock& block, RunningSoftmax& softmax);
  // results = results * kept + sums * added, for rows of `width`. The first block has no results to keep.
  void (*join)(const void* sums, const RunningSoftmax& softmax, bool is_first, int rows, int64_t width, float* results);
};

struct Microkernels {
  const char* name;  // of the ISA
  GemmKernel gemm;
  AttentionKernel attention;
  const struct AmxKernels* amx;  // null, or those of amx.h, which take the large products
  int panels_at_once;            // that the GEMMs of dwords take in each round of their loop

  // Runs the plain byte multiply without touching memory, and returns the number of multiply-adds.
  int64_t (*multiply_registers)(int64_t rounds);
  // Null, or `multiply` for the 3x3 windows that start at `first` and the pixels after it. It moves `next` on.
  void (*multiply_sliding)(const ChunkedLines& lines, int first, int pixels, const Panels& panels,
                           const int32_t* weight_sums, int32_t zero_point, Prefetch& next, Tile& tile);
  // tile[p][c] = sum over t of (tap t of pixel p, channel c, - zero_point) * weight[t][c]
  void (*depthwise)(const Windows& windows, int channels, const TapPair* weights, const int32_t* weight_sums,
                    int32_t zero_point, Tile& tile);
  // The same for windows that are read where they lie.
  void (*depthwise_lines)(const Lines& lines, const TapPair* weights, const int32_t* weight_sums, int32_t zero_point,
                          Tile& tile);
  // The same straight to bytes with no residual, for any number of pixels. The output's `stride` is that of a line.
  void (*depthwise_lines_to_bytes)(const Lines& lines, const TapPair* weights, const int32_t* weight_sums,
                                   int32_t zero_point, const Scaling& scaling, const Epilogue& epilogue);
  // Transforms 6x6 pixels to output[point * point_stride + channel].
  void (*winograd_input)(const uint8_t* const* pixels, int64_t channels, int16_t* output, int64_t point_stride);
  // Transforms 36 points back to the sums of `height` rows of `width` pixels, at most four of each.
  void (*winograd_output)(const int32_t* products, int64_t point_stride, int columns, const int32_t* weight_sums,
                          int32_t zero_point, int height, int width, Tile& tile);
  // Scales a tile, applies the epilogue and writes the region.
  void (*finish)(const Tile& tile, const Scaling& scaling, const Epilogue& epilogue, const Region& region);
  // The same for up to kTileRows rows of any width, which are readable for whole panels.
  void (*finish_rows)(Dwords rows, const Scaling& scaling, const Epilogue& epilogue, const Region& region);

  // Writes a panel's codes as unpacked blocks.
  void (*unpack)(const GroupedPanel& panel, uint8_t* bytes);
  // Makes quantized bytes signed, and stores them as one row of a band.
  void (*center_row)(const uint8_t* bytes, int64_t blocks, int32_t zero, RowBlock* band, int row);
  // Quantizes floats to one row of a band, symmetrically and with a scale for each block.
  void (*quantize_blocks)(const float* values, int64_t size, int32_t zero, RowBlock* band, int row);
  // sums[r][n] = sum over k of (rows[r][k] - its zero point) * weight[n][k], for up to kTilePanels panels of integer
  // codes of up to 7 bits with one `zero`, or of lut4. The `following` panels of the list are fetched meanwhile. `sums`
  // is aligned as a Tile, is as wide, and has a spare row.
  void (*multiply_grouped)(const GroupedRows& rows, const GroupedPanel* panels, int count, int following, float* sums);
  // The same as [row][stream][16], for up to kStreamedRows rows. The panels may lie anywhere, and are unpacked in
  // registers.
  void (*multiply_grouped_streams)(const RowBlock* band, int rows, const GroupedPanel (&panels)[kStreams], float* sums);
  // Turns unpacked codes into the weights that they stand for, as [input channel][16].
  void (*decode)(const GroupedPanel& panel, const uint8_t* unpacked, float* weights);
  // The same weights times one row of blocks * kBlock floats, without storing them.
  void (*decode_and_multiply)(const GroupedPanel& panel, const uint8_t* unpacked, const float* row, float* sums);

  // output[r][n] = sum over k of a[r][k] * b[k][n], for whole panels of columns: in floats, or from pairs of int16 to
  // int32.
  void (*multiply_floats)(Dwords a, Dwords b, GemmSize size, Prefetch next, void* output, int64_t output_stride);
  void (*multiply_pairs)(Dwords a, Dwords b, GemmSize size, Prefetch next, void* output, int64_t output_stride);
  // panel[k][r] = rows[r][k], for kPanel rows, of which the last of `count` is repeated
  void (*transpose_panel)(Dwords rows, int count, int64_t depth, int32_t* panel);
  // output[i] = the dot product of `row` and row i of `others`
  void (*dot_products)(const float* row, Dwords others, int64_t count, int64_t size, Prefetch next, float* output);
  // Replaces scores by exp(score * scale + mask - the largest of those), and returns their sum. The row is filled
  // with zeros to a whole number of panels.
  float (*exponentiate)(float* scores, int64_t count, float scale, MaskRow mask);
  // multiply_pairs where `b` has pairs of int8, the same for int16, and multiply_floats. They fetch as much as they
  // read of `b`, and `next.step` is the size of one row of a panel.
  void (*multiply_cached[3])(Dwords a, Dwords b, GemmSize size, Prefetch next, void* output, int64_t output_stride);
  // Applies a rotary embedding to the first 2 * half features.
  void (*rotate_head)(const float* row, const float* cos, const float* sin, int64_t half, float* output);
  // Rounds whole panels of floats to at most `limit` steps, and returns the step: NaN unless all are finite. The dot
  // product of any two results fits in 32 bits.
  float (*round_head)(const float* row, int64_t size, float limit, int16_t* words);
  // Replaces products by exp(score - peak) * the scale of the key's value, with zeros up to a whole panel. If the
  // products are int32, these weights are int16, and their product with cached values fits in 32 bits.
  void (*weigh_scores)(float* scores, int64_t stride, const ScoreRow* rows, int count, Softmax* results);
  // Adds attention to more keys, given as rows of int32 or float sums, to adjacent partials with `width` values each.
  void (*join_partials)(Partial* partials, const Softmax* others, const void* sums, bool integers, int count,
                        int64_t width);

  // Applies the epilogue to elements [begin, end) of a flat input.
  void (*pointwise)(const Matrix& input, const Epilogue& epilogue, int64_t begin, int64_t end);
  // Reads only as many operands as the operation has.
  void (*arithmetic)(Arithmetic operation, const float* a, const float* b, const float* c, int64_t size, float* output);
  // Sums each column of adjacent rows, or its squares. Several sums are written as whole panels.
  void (*sum_columns)(const float* input, int64_t rows, int64_t columns, bool squares, float* sums);
  // Up to kRowsAtOnce rows. The output is writable for a whole panel past each.
  void (*normalize_rows)(const float* const* rows, int count, int64_t size, const Norm& norm, float* output);
  // output = activation(row) * factors
  void (*gate_row)(const float* row, int64_t size, Activation activation, const float* factors, float* output);
  // Quantizes each of up to kRowsAtOnce rows to the full uint8 range of its own values.
  void (*quantize_rows)(Dwords rows, int count, int64_t size, uint8_t* output, RowQParams* parameters);
  // Quantizes to 16 bits, and writes each code's two bytes apart.
  void (*quantize_words)(const float* values, int64_t size, const WordQParams& parameters, uint8_t* high, uint8_t* low);
  // The same codes whole, less 32,768.
  void (*round_to_words)(const float* values, int64_t size, const WordQParams& parameters, int16_t* words);
  void (*copy_runs)(const Runs& runs);
  // output[c * output_stride + r] = rows[r][c]
  void (*transpose)(Dwords rows, int64_t count, int64_t columns, int32_t* output, int64_t output_stride);
  // output[p * channels + c] = planes[c * plane_bytes + p]
  void (*interleave_planes)(const uint8_t* planes, int64_t plane_bytes, int channels, int64_t pixels, uint8_t* output);
  // Makes a tile of a region of bytes, less their zero point.
  void (*widen)(const Matrix& bytes, const Region& region, Tile& tile);
  // Resizes a line, whose `stride` is its channels. The output needs a spare panel.
  void (*stretch_line)(const Matrix& line, const Blend* blends, int64_t pixels, float* output);
  void (*blend_lines)(const float* first, const float* second, float weight, int64_t size, float* output);
  void (*blend_corners)(const float* const (&corners)[4], const float (&weights)[4], int64_t size, float* output);
  // The mean of each column of adjacent rows, and the sum of its squared differences from that, for whole panels.
  void (*moments)(const float* input, int64_t rows, int64_t columns, float* means, float* squares);
  // Replaces each column of rows that are `stride` apart by its softmax, in an output with the same stride.
  void (*softmax_columns)(const float* input, int64_t rows, int64_t stride, int64_t columns, float* output);
  // output[c] = the largest of taps[t][c], or the sum of those less the zero point
  void (*max_taps)(const uint8_t* const* taps, int64_t count, int64_t channels, uint8_t* output);
  void (*sum_taps)(const uint8_t* const* taps, int64_t count, int64_t channels, int32_t zero_point, int32_t* sums);
  // Either of those for taps that hold floats.
  void (*pool_floats)(const uint8_t* const* taps, int64_t count, int64_t channels, bool sums, float* output);
};

// The bits that CPUID must report, and the registers that the operating system must save.
struct CpuFeatures {
  unsigned leaf1_ecx, leaf7_ebx, leaf7_ecx, leaf7_edx, leaf7_1_eax, xcr0;
};

// Each file in isa/ defines one, under the file's name. It holds only data, since its code may not run on this CPU.
struct Isa {
  const char* name;
  int rank;         // the highest that the CPU supports is chosen
  const Isa* base;  // null, or one whose needs it shares, and whose microkernels it keeps unless it has its own
  CpuFeatures needs;
  void (*install)(Microkernels& table);
  bool (*starts)(const Microkernels& table);  // null, or it is passed over unless this succeeds
};

// The best table that this CPU runs, no higher than the ISA that PT2E_QUANT_ISA names.
const Microkernels& microkernels();

}  // namespace pq
