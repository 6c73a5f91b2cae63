// Layers with 16-bit inputs, in one GEMM of words. A word is its code less 32,768.
#include "pixel.h"

namespace pq {
namespace {

constexpr int32_t kMiddleCode = 1 << 15;
constexpr int64_t kRunRows = 6;  // that the microkernel takes at once

// The part of the padded input that the windows read.
Extent padded_size(const Geometry& g) {
  Extent size;
  for (int axis = 0; axis < 3; ++axis)
    size[axis] = (g.output[axis] - 1) * g.stride[axis] + (g.kernel[axis] - 1) * g.dilation[axis] + 1;
  return size;
}

// The result is valid until this thread's next call.
const int16_t* padded_words(const FloatRows& input, const WordQParams& parameters, const Geometry& g) {
  thread_local Scratch<int16_t> scratch;
  const Extent size = padded_size(g);
  const int64_t lines = g.batch * size[0] * size[1], width = size[2], channels = g.channels;
  const int64_t piece = ceil_div(8192, channels), pieces = ceil_div(width, piece);
  int16_t* const words = scratch.reserve(lines * width * channels);
  run_tasks(lines * pieces, threads_for(lines * width * channels / 2), [&](int64_t task) {
    const int64_t line = task / pieces, begin = task % pieces * piece, end = std::min(width, begin + piece);
    const Pixel pixel(line * width, size);
    const int64_t depth = pixel.at[0] - g.padding[0], height = pixel.at[1] - g.padding[1];
    const bool is_inside = inside(depth, g.input[0]) && inside(height, g.input[1]);
    const int64_t left = std::clamp(g.padding[2], begin, end);
    const int64_t right = is_inside ? std::clamp(g.padding[2] + g.input[2], left, end) : left;
    int16_t* const target = words + line * width * channels;
    std::fill(target + begin * channels, target + left * channels, parameters.zero_point - kMiddleCode);
    std::fill(target + right * channels, target + end * channels, parameters.zero_point - kMiddleCode);
    if (left == right) return;
    const float* const floats = input.row(row_start(g, pixel.image, depth, height) / channels + left - g.padding[2]);
    microkernels().round_to_words(floats, (right - left) * channels, parameters, target + left * channels);
  });
  return words;
}

struct Worker {
  const FloatRows& input;
  const WordQParams& parameters;
  const Geometry& g;
  const PackedWeights& w;
  const Epilogue& epilogue;
  const int16_t* const padded;  // null if a row of the input is a row of the GEMM
  const int64_t tiles, spans;
  const int64_t stride = (w.chunks * kChunk / 32 | 1) * 32 + 64;  // an odd number of cache lines
  const Microkernels& micro = microkernels();

  int64_t loaded = -1, first = 0, count = 0;
  int16_t* rows = nullptr;

  void operator()(int64_t task) {
    const int64_t group = task / spans / tiles, panels = ceil_div(w.outputs_per_group, kPanel);
    if (task / spans != loaded) load(task / spans % tiles, group), loaded = task / spans;
    const int64_t column = task % spans * kTileColumns, channel = group * panels * kPanel + column;
    const int columns = std::min<int64_t>(kTileColumns, w.outputs_per_group - column);
    Tile tile;
    micro.gemm.multiply_word_rows({rows, stride / 2}, count,
                                  {w.data + channel * w.chunks * kChunk, nullptr, w.chunks, columns},
                                  w.channels.weight_sums + channel, parameters.zero_point - kMiddleCode, tile);
    micro.finish(tile, {w.channels.scales + channel, w.channels.bias + channel, nullptr, true}, epilogue,
                 {first, group * w.outputs_per_group + column, int(count), columns});
  }

  void load(int64_t tile, int64_t group) {
    thread_local Scratch<int16_t> scratch;
    const int64_t all = g.batch * volume(g.output), runs = ceil_div(all, kRunRows);
    first = runs * tile / tiles * kRunRows, count = std::min(all, runs * (tile + 1) / tiles * kRunRows) - first;
    rows = scratch.reserve(count * stride);
    if (padded) return gather(group);
    for (int64_t done = 0; done < count; done += kRowsAtOnce) {
      const int64_t some = std::min<int64_t>(kRowsAtOnce, count - done);
      const Dwords floats = input.rows(first + done, some);
      for (int64_t r = 0; r < some; ++r) {
        micro.round_to_words(static_cast<const float*>(floats.data) + r * floats.stride, input.size, parameters,
                             rows + (done + r) * stride);
      }
    }
  }

  // Copies each run of adjacent taps, for all the pixels of a line at once.
  void gather(int64_t group) const {
    const Extent size = padded_size(g);
    const int64_t channels = g.channels / w.groups, taps = g.dilation[2] == 1 && w.groups == 1 ? g.kernel[2] : 1;
    for (int64_t done = 0, pixels; done < count; done += pixels) {
      const Pixel pixel(first + done, g.output);
      pixels = std::min(count - done, g.output[2] - pixel.at[2]);
      const auto at = [&](int axis, int64_t tap) { return pixel.source(g, axis, tap) + g.padding[axis]; };
      int16_t* target = rows + done * stride;
      for (int64_t d = 0; d < g.kernel[0]; ++d) {
        for (int64_t h = 0; h < g.kernel[1]; ++h) {
          const int64_t line = ((pixel.image * size[0] + at(0, d)) * size[1] + at(1, h)) * size[2];
          for (int64_t x = 0; x < g.kernel[2]; x += taps, target += taps * channels) {
            const int16_t* const source = padded + (line + at(2, x)) * g.channels + group * channels;
            micro.copy_runs({reinterpret_cast<const uint8_t*>(source), 2 * g.stride[2] * g.channels,
                             reinterpret_cast<uint8_t*>(target), 2 * stride, pixels, 2 * taps * channels});
          }
        }
      }
    }
  }
};

}  // namespace

bool word_gemm(const FloatRows& input, const WordQParams& parameters, const Geometry& g, const PackedWeights& w,
               const Epilogue& epilogue) {
  const int64_t rows = g.batch * volume(g.output);
  // Widening the weights must pay, and only the kernels for bytes skip padding, or fill a panel with several pixels.
  const bool pays =
      rows >= 2 * kRunRows && volume(padded_size(g)) <= 2 * volume(g.input) && w.outputs_per_group > kPanel / 2;
  if (!microkernels().gemm.multiply_word_rows || !pays) return false;
  const bool is_linear = g.is_pointwise() && w.groups == 1;
  const int threads = threads_for(rows * w.groups * w.outputs_per_group * w.chunks / 2);
  const int64_t runs = ceil_div(rows, kRunRows), spans = ceil_div(w.outputs_per_group, kTileColumns);
  const int64_t fewest = ceil_div(runs, kTileRows / kRunRows);
  const int64_t tiles = spans * w.groups >= 2 * threads ? fewest : std::min(runs, round_up(fewest, threads));
  const int16_t* const padded = is_linear ? nullptr : padded_words(input, parameters, g);
  run_tasks(w.groups * tiles * spans, threads, Worker{input, parameters, g, w, epilogue, padded, tiles, spans});
  return true;
}

}  // namespace pq
