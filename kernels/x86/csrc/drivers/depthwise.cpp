// Depthwise convolution with any window. A task copies the input under a band of output rows into a padded slab,
// where every tap lies at a fixed distance from its window's corner.
#include <cstring>

#include "pixel.h"

namespace pq {
namespace {

constexpr int64_t kSlabBytes = 96 << 10;

// The input pixels that `outputs` outputs cover along an axis.
int64_t span(const Geometry& g, int axis, int64_t outputs) {
  return (outputs - 1) * g.stride[axis] + (g.kernel[axis] - 1) * g.dilation[axis] + 1;
}

// Fills a slab of [kernel depth][lines][width] pixels for the band that starts at `corner`.
void fill_slab(const Activations& input, const Geometry& g, const Pixel& corner, int64_t lines, int64_t plane_bytes,
               uint8_t* slab) {
  const int padding = input.zero_point_of(corner.image);
  const int64_t width = span(g, 2, g.output[2]), line_bytes = width * g.channels;
  const int64_t left = std::min(g.padding[2], width) * g.channels;
  const int64_t copied = std::min(g.input[2] * g.channels, line_bytes - left);
  for (int64_t plane = 0; plane < g.kernel[0]; ++plane) {
    for (int64_t line = 0; line < lines; ++line) {
      uint8_t* target = slab + plane * plane_bytes + line * line_bytes;
      const int64_t depth = corner.source(g, 0, plane), height = corner.source(g, 1) + line;
      if (inside(depth, g.input[0]) && inside(height, g.input[1])) {
        std::memset(target, padding, left);
        std::memcpy(target + left, input.data + row_start(g, corner.image, depth, height), copied);
        std::memset(target + left + copied, padding, line_bytes - left - copied);
      } else {
        std::memset(target, padding, line_bytes);
      }
    }
  }
}

}  // namespace

void depthwise_convolution(const Activations& input, const Geometry& g, const TapPair* weights,
                           const Channels& channels, const Epilogue& epilogue) {
  if (depthwise_along_lines(input, g, weights, channels, epilogue)) return;
  const Microkernels& micro = microkernels();
  const int64_t planes = g.batch * g.output[0], height = g.output[1], width = g.output[2];
  const int threads = threads_for(planes * height * width * g.channels * (volume(g.kernel) + 4) / 10);
  const int64_t line_bytes = span(g, 2, width) * g.channels;
  const int64_t rows_in_cache = std::max<int64_t>(2, kSlabBytes / (g.kernel[0] * g.stride[1] * line_bytes));
  const int64_t bands = std::min(height, round_up(ceil_div(height, rows_in_cache), ceil_div(threads, planes)));
  const int64_t plane_bytes = span(g, 1, ceil_div(height, bands)) * line_bytes;

  std::vector<int64_t> offsets;
  for (Pixel tap(0, g.kernel); tap.image == 0; tap.advance(g.kernel)) {
    offsets.push_back(tap.at[0] * plane_bytes + tap.at[1] * g.dilation[1] * line_bytes +
                      tap.at[2] * g.dilation[2] * g.channels);
  }
  const int pairs = ceil_div(offsets.size(), 2);
  offsets.resize(2 * pairs);  // an odd last tap is paired with zero weights

  run_tasks(planes * bands, threads, [&](int64_t task) {
    thread_local Scratch<uint8_t> slab_scratch;
    const int64_t top = height * (task % bands) / bands, rows = height * (task % bands + 1) / bands - top;
    const int64_t pixel = (task / bands * height + top) * width;
    const Pixel corner(pixel, g.output);
    uint8_t* slab = slab_scratch.reserve(g.kernel[0] * plane_bytes + kTileColumns);
    fill_slab(input, g, corner, span(g, 1, rows), plane_bytes, slab);

    const int32_t zero_point = input.zero_point_of(corner.image);
    float row_scales[kTileRows];
    if (input.per_image) std::fill_n(row_scales, kTileRows, input.per_image[corner.image].scale);
    Tile tile;
    const int64_t pixels = rows * width, even_share = round_up(ceil_div(pixels, ceil_div(pixels, kTileRows)), 2);
    for (int64_t done = 0, x = 0, y = 0; done < pixels; done += even_share) {
      const int count = std::min(even_share, pixels - done);
      int64_t corners[kTileRows + 1];
      for (int i = 0; i < count; ++i) {
        corners[i] = y * g.stride[1] * line_bytes + x * g.stride[2] * g.channels;
        if (++x == width) x = 0, ++y;
      }
      corners[count] = corners[count - 1];
      for (int64_t c = 0; c < g.channels; c += kTileColumns) {
        const Region region{pixel + done, c, count, int(std::min<int64_t>(kTileColumns, g.channels - c))};
        micro.depthwise({slab + c, corners, offsets.data(), pairs, count}, region.columns,
                        weights + c / kTileColumns * pairs, channels.weight_sums + c, zero_point, tile);
        micro.finish(tile, {channels.scales + c, channels.bias + c, input.per_image ? row_scales : nullptr}, epilogue,
                     region);
      }
    }
  });
}

}  // namespace pq
