// 3x3 convolution by Winograd's F(4x4, 3x3), with a quarter of the multiplies and still exact.
//
// The weights' transform is scaled to integers that fit 16 bits, so the result is 576 = 9 * 64 times the sum,
// modulo 2^32. Nine has an inverse modulo 2^32, which leaves 64 times the sum. That is exact for sums below 2^25,
// which packing proves from the weights before it gives a layer a key.
#include <map>
#include <mutex>

#include "pixel.h"

namespace pq {
namespace {

constexpr int kPoints = 36, kPatchPixels = 16;
constexpr int64_t kBlockPatches = 24;  // a patch is 4x4 outputs
constexpr int64_t kRowsInRegisters = 6;

using Transformed = Scratch<int16_t>;  // [tile of panels][point][panel][input channel / 2][16 output channels][2]

Transformed transform_weights(const PackedWeights& w, int64_t channels) {
  constexpr int kRows[6][3] = {{6, 0, 0}, {-4, -4, -4}, {-4, 4, -4}, {1, 2, 4}, {1, -2, 4}, {0, 0, 6}};
  const int64_t panels = ceil_div(w.outputs_per_group, kPanel);
  Transformed result;
  int16_t* const transformed = result.reserve(panels * kPoints * channels * kPanel);
  for (int64_t panel = 0; panel < panels; ++panel) {
    const int64_t first = panel / kTilePanels * kTilePanels, in_tile = std::min<int64_t>(kTilePanels, panels - first);
    for (int64_t c = 0; c < channels; ++c) {
      int halfway[6][3][kPanel] = {};
      for (int tap = 0; tap < 9; ++tap) {
        const int64_t k = tap * channels + c;
        const int8_t* weights = w.data + panel * w.chunks * kChunkBytes + k / 4 * 4 * kPanel + k % 4;
        for (int y = 0; y < 6; ++y) {
          for (int n = 0; n < kPanel; ++n) halfway[y][tap % 3][n] += kRows[y][tap / 3] * weights[4 * n];
        }
      }
      for (int point = 0; point < kPoints; ++point) {
        const auto& [left, middle, right] = halfway[point / 6];
        const int* row = kRows[point % 6];
        int16_t* target =
            &transformed[((first * kPoints + point * in_tile + panel - first) * channels + c / 2 * 2) * kPanel + c % 2];
        for (int n = 0; n < kPanel; ++n) target[2 * n] = row[0] * left[n] + row[1] * middle[n] + row[2] * right[n];
      }
    }
  }
  return result;
}

// Transformed weights are eight times as large as stored ones, so no file holds them. A layer derives them at its first
// call, and they live as long as it does: a package has its own copy of this code, and derived.py frees those of a
// graph.
struct Derived {
  std::mutex mutex;
  std::map<std::pair<WeightKey, int64_t>, std::shared_ptr<const Transformed>> by_layer;
} derived;

std::shared_ptr<const Transformed> weights_of(const WeightKey& key, const PackedWeights& w, int64_t channels) {
  const std::lock_guard lock(derived.mutex);
  auto& weights = derived.by_layer[{key, channels}];
  if (!weights) weights = std::make_shared<Transformed>(transform_weights(w, channels));
  return weights;
}

Extent patches_of(const Geometry& g) { return {1, ceil_div(g.output[1], 4), ceil_div(g.output[2], 4)}; }

struct Worker {
  const Activations& input;
  const Geometry& g;
  const PackedWeights& w;
  const Transformed& weights;
  const Epilogue& epilogue;
  const Extent patches;
  const int64_t blocks, spans;
  const Microkernels& micro = microkernels();

  int64_t loaded = -1, first = 0, count = 0, input_stride = 0;
  int16_t* inputs = nullptr;  // [point][patch][channel]

  void operator()(int64_t task) {
    thread_local Scratch<int32_t> scratch;
    if (task / spans != loaded) transform_block(task / spans);
    const int64_t column = task % spans * kTileColumns, pairs = g.channels / 2;
    const int columns = std::min<int64_t>(kTileColumns, w.outputs_per_group - column);
    const int64_t stride = count * kTileColumns + kPanel;  // an odd number of cache lines
    int32_t* const products = scratch.reserve(kPoints * stride);
    const int16_t* panel = weights.data() + column * kPoints * g.channels;
    const int64_t words = round_up(columns, kPanel) * g.channels;  // of one point
    // Spreads the fetches of the next weights over all passes.
    const int64_t step = ceil_div(64 * micro.panels_at_once, ceil_div(count, kRowsInRegisters));
    for (int point = 0; point < kPoints; ++point, panel += words) {
      const Prefetch next{reinterpret_cast<const int8_t*>(panel + micro.panels_at_once * kPanel * g.channels), step};
      micro.multiply_pairs({inputs + point * input_stride, pairs}, {panel, kPanel, pairs * kPanel},
                           {int(count), pairs, columns}, next, products + point * stride, kTileColumns);
    }
    Pixel patch(first, patches);
    for (int64_t i = 0; i < count; ++i, patch.advance(patches))
      finish(patch, products + i * kTileColumns, stride, column, columns);
  }

  void transform_block(int64_t block) {
    thread_local Scratch<int16_t> scratch;
    thread_local Scratch<uint8_t> padding_scratch;
    const int64_t all = g.batch * volume(patches);
    const auto first_of = [&](int64_t i) {
      return i < blocks ? all / kRowsInRegisters * i / blocks * kRowsInRegisters : all;
    };
    loaded = block, first = first_of(block), count = first_of(block + 1) - first;
    input_stride = (count * g.channels / 32 | 1) * 32;
    inputs = scratch.reserve(kPoints * input_stride);
    uint8_t* const padding = padding_scratch.reserve(g.channels);
    Pixel patch(first, patches);
    for (int64_t i = 0; i < count; ++i, patch.advance(patches)) {
      std::fill_n(padding, g.channels, input.zero_point_of(patch.image));
      const uint8_t* pixels[kPoints];
      for (int y = 0; y < 6; ++y) {
        const int64_t height = 4 * patch.at[1] + y - g.padding[1], left = 4 * patch.at[2] - g.padding[2];
        const int64_t start = row_start(g, patch.image, 0, height) + left * g.channels;
        for (int x = 0; x < 6; ++x) {
          pixels[6 * y + x] = inside(height, g.input[1]) && inside(left + x, g.input[2])
                                  ? input.data + start + x * g.channels
                                  : padding;
        }
      }
      micro.winograd_input(pixels, g.channels, inputs + i * g.channels, input_stride);
    }
  }

  void finish(const Pixel& patch, const int32_t* products, int64_t stride, int64_t column, int columns) const {
    const int64_t top = 4 * patch.at[1], left = 4 * patch.at[2];
    const int height = std::min<int64_t>(4, g.output[1] - top), width = std::min<int64_t>(4, g.output[2] - left);
    int64_t offsets[kPatchPixels];
    for (int y = 0; y < height; ++y) {
      for (int x = 0; x < 4; ++x) offsets[y * width + x] = y * g.output[2] + x;
    }
    const Region region{(patch.image * g.output[1] + top) * g.output[2] + left, column, height * width, columns,
                        offsets};
    Tile tile;
    micro.winograd_output(products, stride, round_up(columns, kPanel), w.channels.weight_sums + column,
                          input.zero_point_of(patch.image), height, width, tile);
    float scales[kPatchPixels];
    if (input.per_image) std::fill_n(scales, kPatchPixels, input.per_image[patch.image].scale);
    micro.finish(tile, {w.channels.scales + column, w.channels.bias + column, input.per_image ? scales : nullptr},
                 epilogue, region);
  }
};

}  // namespace

void free_derived_weights(const WeightKey& key) {
  const std::lock_guard lock(derived.mutex);
  std::erase_if(derived.by_layer, [&](const auto& entry) { return entry.first.first == key; });
}

bool suits_winograd(const Geometry& g, const PackedWeights& w) {
  const Extent patches = patches_of(g), ones{1, 1, 1};
  const int64_t count = g.batch * volume(patches), matrix = g.channels * w.outputs_per_group;
  const bool applies = g.kernel == Extent{1, 3, 3} && g.stride == ones && g.dilation == ones && g.input[0] == 1 &&
                       g.output[0] == 1 && w.groups == 1 && g.channels % 32 == 0;
  // Patches must be mostly full, and enough of them must share each read of the larger weights.
  const GemmKernel& gemm = microkernels().gemm;
  const bool pays = matrix >= gemm.least_winograd_matrix && 16 * volume(patches) <= 1.5 * volume(g.output) &&
                    count >= (matrix <= gemm.small_winograd_matrix ? 12 : 32);
  // AMX multiplies bytes ten times as fast as VNNI, and no words.
  return applies && pays && !suits_sliding(g, w) && !microkernels().amx;
}

void winograd_convolution(const Activations& input, const Geometry& g, const PackedWeights& w, const WeightKey& key,
                          const Epilogue& epilogue) {
  const Extent patches = patches_of(g);
  const int64_t count = g.batch * volume(patches), matrix = g.channels * w.outputs_per_group;
  const std::shared_ptr<const Transformed> weights = weights_of(key, w, g.channels);
  const int threads = threads_for(count * matrix * 2);
  const int64_t spans = ceil_div(w.outputs_per_group, kTileColumns);
  const int64_t blocks =
      std::clamp(ceil_div(threads, spans), std::max<int64_t>(1, count / kBlockPatches), count / kRowsInRegisters);
  run_tasks(blocks * spans, threads, Worker{input, g, w, *weights, epilogue, patches, blocks, spans});
}

}  // namespace pq
