// Max and average pooling over channels-last images of bytes or floats.
#include "pixel.h"

namespace pq {
namespace {

using Taps = std::vector<const uint8_t*>;

constexpr int kAveragesAtOnce = 8;

// Coordinates begin, begin + step, ... below end, along one axis of the input.
struct Range {
  int64_t begin, end, step;
};

Range sliding_window(const Geometry& g, const Pixel& pixel, int axis) {
  int64_t begin = pixel.source(g, axis);
  while (begin < 0) begin += g.dilation[axis];
  return {begin, std::min(g.input[axis], pixel.source(g, axis, g.kernel[axis] - 1) + 1), g.dilation[axis]};
}

Range adaptive_window(const Geometry& g, const Pixel& pixel, int axis) {
  return {pixel.at[axis] * g.input[axis] / g.output[axis],
          ceil_div((pixel.at[axis] + 1) * g.input[axis], g.output[axis]), 1};
}

// Calls `reduce(index, pixel, taps)` for each output pixel, with the input pixels in its window.
template <class Window, class Reduce>
void for_each_window(const Matrix& image, Geometry g, Window window, Reduce reduce) {
  const uint8_t* const input = static_cast<const uint8_t*>(image.data);
  g.channels *= element_bytes(image);
  const int threads = threads_for(g.batch * volume(g.input) * (g.channels / 8 + 8));
  const int64_t width = g.output[2];
  run_tasks(g.batch * g.output[0] * g.output[1], threads, [&, reduce, taps = Taps()](int64_t row) mutable {
    Pixel pixel(row * width, g.output);
    const Range depths = window(g, pixel, 0), heights = window(g, pixel, 1);
    for (; pixel.at[2] < width; ++pixel.at[2]) {
      const Range widths = window(g, pixel, 2);
      taps.clear();
      for (int64_t d = depths.begin; d < depths.end; d += depths.step) {
        for (int64_t h = heights.begin; h < heights.end; h += heights.step) {
          const uint8_t* line = input + row_start(g, pixel.image, d, h);
          for (int64_t w = widths.begin; w < widths.end; w += widths.step) taps.push_back(line + w * g.channels);
        }
      }
      reduce(row * width + pixel.at[2], pixel, taps);
    }
  });
}

// With ceil_mode a window may reach past the padding, and that part does not count.
int64_t pixels_with_padding(const Geometry& g, const Pixel& pixel) {
  int64_t count = 1;
  for (int axis = 0; axis < 3; ++axis) {
    count *= std::min(g.kernel[axis], g.input[axis] + g.padding[axis] - pixel.source(g, axis));
  }
  return count;
}

// Each thread sums the pixels that it has most likely written.
void average_images(const Matrix& input, int64_t images, int64_t pixels, const Epilogue& epilogue) {
  constexpr int64_t kPixelsAtOnce = 64;
  const Microkernels& micro = microkernels();
  const int64_t channels = input.stride, stride = round_up(channels, kPanel);
  const int threads = threads_for(images * pixels * (channels / 16 + 2));
  const int64_t parts = ceil_div(threads, images);
  std::vector<int32_t> totals(images * parts * stride);
  run_tasks(images * parts, threads, [&](int64_t task) {
    thread_local Scratch<int32_t> scratch;
    int32_t *const sums = scratch.reserve(stride), *const total = totals.data() + task * stride;
    const int64_t end = pixels * (task + 1) / parts, width = channels;
    for (int64_t first = pixels * task / parts; first < end; first += kPixelsAtOnce) {
      const uint8_t* taps[kPixelsAtOnce];
      const int64_t count = std::min(kPixelsAtOnce, end - first);
      for (int64_t i = 0; i < count; ++i) taps[i] = static_cast<const uint8_t*>(input.data) + (first + i) * width;
      micro.sum_taps(taps, count, width, input.zero_point, sums);
      for (int64_t c = 0; c < width; ++c) total[c] += sums[c];
    }
  });
  const std::vector<float> scales(stride, input.scale), no_bias(stride);
  const float share = 1.f / pixels;
  for (int64_t image = 0; image < images; ++image) {
    int32_t* const total = totals.data() + image * parts * stride;
    for (int64_t i = stride; i < parts * stride; ++i) total[i % stride] += total[i];
    micro.finish_rows({total, stride}, {scales.data(), no_bias.data(), &share}, epilogue, {image, 0, 1, int(channels)});
  }
}

}  // namespace

void max_pool(const Matrix& input, const Geometry& g, void* output) {
  const Microkernels& micro = microkernels();
  for_each_window(input, g, sliding_window, [&](int64_t index, const Pixel&, const Taps& taps) {
    if (input.quantized)
      micro.max_taps(taps.data(), taps.size(), g.channels, static_cast<uint8_t*>(output) + index * g.channels);
    else
      micro.pool_floats(taps.data(), taps.size(), g.channels, false, static_cast<float*>(output) + index * g.channels);
  });
}

void average_pool(const Matrix& input, const Geometry& g, Divisor divisor, const Epilogue& epilogue) {
  if (divisor == Divisor::kAdaptiveWindow && volume(g.output) == 1 && input.quantized)
    return average_images(input, g.batch, volume(g.input), epilogue);
  const Microkernels& micro = microkernels();
  const int64_t stride = round_up(g.channels, kPanel);
  const std::vector<float> scales(stride, input.scale), no_bias(stride);
  // The sums of a few pixels of a line are finished together.
  const auto average = [&, shares = std::array<float, kAveragesAtOnce>()](int64_t index, const Pixel& pixel,
                                                                          const Taps& taps) mutable {
    thread_local Scratch<int32_t> scratch;
    int32_t* const sums = scratch.reserve(kAveragesAtOnce * stride);
    const int row = pixel.at[2] % kAveragesAtOnce;
    shares[row] = 1.f / (divisor == Divisor::kPixelsWithPadding ? pixels_with_padding(g, pixel) : int64_t(taps.size()));
    if (input.quantized)
      micro.sum_taps(taps.data(), taps.size(), g.channels, input.zero_point, sums + row * stride);
    else
      micro.pool_floats(taps.data(), taps.size(), g.channels, true, reinterpret_cast<float*>(sums + row * stride));
    if (row + 1 < kAveragesAtOnce && pixel.at[2] + 1 < g.output[2]) return;
    micro.finish_rows({sums, stride}, {scales.data(), no_bias.data(), shares.data(), !input.quantized}, epilogue,
                      {index - row, 0, row + 1, int(g.channels)});
  };
  const auto window = divisor == Divisor::kAdaptiveWindow ? adaptive_window : sliding_window;
  for_each_window(input, g, window, average);
}

}  // namespace pq
