// Depthwise convolution. A task copies the input under a band of output rows into a padded slab,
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

bool fits_strips(const Geometry& g) {
  const int64_t size = g.kernel[2];
  return (size == 3 || size == 5 || size == 7) && g.kernel == Extent{1, size, size} && g.stride[2] <= 2 && volume(g.dilation) == 1;
}

}  // namespace

void depthwise_convolution(const Activations& input, const Geometry& g, const TapPair* weights, const Channels& channels,
                           const Epilogue& epilogue) {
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

  const bool in_strips = micro.vnni && fits_strips(g);
  const int64_t strip = in_strips ? kStrip : 1, stacked_per_channel = stacked_taps(g.kernel[2]);

  run_tasks(planes * bands, threads, [&, stacked = static_cast<int32_t*>(nullptr)](int64_t task) mutable {
    thread_local Scratch<uint8_t> slab_scratch;
    thread_local Scratch<int32_t> weight_scratch;
    if (in_strips && !stacked) {
      stacked = weight_scratch.reserve(round_up(g.channels, kPanel) * stacked_per_channel);
      micro.stack_taps(g.kernel[2], g.channels, weights, stacked);
    }
    const int64_t top = height * (task % bands) / bands, rows = height * (task % bands + 1) / bands - top;
    int64_t pixel = (task / bands * height + top) * width;
    const Pixel corner(pixel, g.output);
    uint8_t* slab = slab_scratch.reserve(g.kernel[0] * plane_bytes + (strip - 1) * g.stride[2] * g.channels + kTileColumns);
    fill_slab(input, g, corner, span(g, 1, rows), plane_bytes, slab);

    const int32_t zero_point = input.zero_point_of(corner.image);
    float row_scales[kTileRows];
    if (input.per_image) std::fill_n(row_scales, kTileRows, input.per_image[corner.image].scale);
    Tile tile;
    const int64_t strips = rows * ceil_div(width, strip), tiles = ceil_div(strips, kTileRows / strip);
    const int64_t even_share = round_up(ceil_div(strips, tiles), 2);
    for (int64_t done = 0, x = 0, y = 0; done < strips; done += even_share) {
      const int count = std::min(even_share, strips - done);
      int64_t corners[kTileRows + 1];
      int first_rows[kTileRows], pixels = 0;
      for (int i = 0; i < count; ++i) {
        corners[i] = y * g.stride[1] * line_bytes + x * g.stride[2] * g.channels;
        first_rows[i] = pixels, pixels += std::min(strip, width - x);
        if ((x += strip) >= width) x = 0, ++y;
      }
      corners[count] = corners[count - 1];
      for (int64_t c = 0; c < g.channels; c += kTileColumns) {
        const Region region{pixel, c, pixels, int(std::min<int64_t>(kTileColumns, g.channels - c))};
        if (in_strips) {
          micro.depthwise_strips({int(g.kernel[2]), int(g.stride[2]), count, g.channels, line_bytes, slab + c, corners, first_rows},
                                 region.columns, stacked + c * stacked_per_channel, channels.weight_sums + c, zero_point, tile);
        } else {
          micro.depthwise({slab + c, corners, offsets.data(), pairs, count}, region.columns, weights + c / kTileColumns * pairs,
                          channels.weight_sums + c, zero_point, tile);
        }
        micro.finish(tile, {channels.scales + c, channels.bias + c, input.per_image ? row_scales : nullptr}, epilogue, region);
      }
      pixel += pixels;
    }
  });
}

}  // namespace pq
