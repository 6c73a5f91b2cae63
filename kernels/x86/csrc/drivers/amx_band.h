// Lays a convolution's input out so that AMX can load the windows of 16 pixels at one stride.
//
// A band is a padded copy of the lines that a block of output pixels reads. Positions number the output pixels as if
// each line, and each image, went on over its padding. Any tap of any position's window then lies at
// position * stride + a fixed offset. Lines that a vertical stride separates, and those of other depths, lie in planes
// of their own.
#pragma once

#include <numeric>

#include "../amx.h"
#include "pixel.h"

namespace pq {

struct BandLayout {
  const Geometry& g;
  bool in_place;          // whether the input is its own band
  int64_t pixel_bytes;    // from one pixel of the band to the next
  int64_t stride;         // from one position to the next
  int64_t width, height;  // in positions
  int64_t phases;         // planes for each depth of the kernel
  int64_t reach;          // from a window's first byte in a plane to the end of its last

  BandLayout(const Activations& input, const Geometry& geometry, int64_t outputs) : g(geometry) {
    // Sixteen rows at such a stride share two sets of the L1 cache, and evict each other.
    const bool collides = g.channels % kAmxBytes == 0 && g.channels * g.stride[2] % 2048 == 0 && outputs >= 256;
    in_place = g.is_pointwise() && !collides;
    pixel_bytes = g.channels + (collides ? kAmxBytes : 0), stride = pixel_bytes * g.stride[2];
    // A line's windows may end in the padding that starts the next, unless that can belong to another zero point.
    const int64_t window = (g.kernel[2] - 1) * g.dilation[2] + 1, read = (g.output[2] - 1) * g.stride[2] + window;
    const int64_t shared = input.per_image ? 0 : std::clamp<int64_t>(read - g.padding[2] - g.input[2], 0, g.padding[2]);
    const int64_t halo = (g.kernel[1] - 1) * g.dilation[1] / g.stride[1];
    width = std::max(g.output[2], ceil_div(read - shared, g.stride[2])), height = g.output[1] + halo;
    phases = std::min(g.kernel[1], g.stride[1] / std::gcd(g.stride[1], g.dilation[1]));
    reach = halo * width * stride + window * pixel_bytes;
  }

  int64_t planes() const { return g.kernel[0] * phases; }

  int64_t position_of(int64_t pixel) const {
    const int64_t line = pixel / g.output[2];
    return (line / g.output[1] * height + line % g.output[1]) * width + pixel % g.output[2];
  }

  // Of a tap, from its window's first byte.
  int64_t offset_of(const Extent& tap, int64_t plane_bytes) const {
    return (tap[0] * phases + tap[1] % phases) * plane_bytes + tap[1] * g.dilation[1] / g.stride[1] * width * stride +
           tap[2] * g.dilation[2] * pixel_bytes;
  }

  // Writes what the windows from position `first` to position `last` read of each plane.
  void fill(const Activations& input, int64_t first, int64_t last, uint8_t* band, int64_t plane_bytes) const {
    const int64_t line_pixels = width * g.stride[2], count = ((last - first) * stride + reach) / pixel_bytes;
    for (int64_t plane = 0; plane < planes(); ++plane) {
      const int64_t phase = plane % phases * g.dilation[1] % g.stride[1];
      uint8_t* target = band + plane * plane_bytes;
      const Extent lines{g.output[0], height, 1};
      Pixel line(first / width, lines);
      for (int64_t left = count, x = first % width * g.stride[2]; left > 0; line.advance(lines), x = 0) {
        const int64_t pixels = std::min(left, line_pixels - x);
        const int64_t depth = line.source(g, 0, plane / phases), y = line.source(g, 1) + phase;
        const bool exists = line.image < g.batch && inside(depth, g.input[0]) && inside(y, g.input[1]);
        const int64_t before = exists ? std::clamp<int64_t>(g.padding[2] - x, 0, pixels) : pixels;
        const int64_t end = std::clamp(g.padding[2] + g.input[2] - x, before, pixels);
        const int zero_point = input.zero_point_of(std::min(line.image, g.batch - 1));
        if (before > 0) std::memset(target, zero_point, before * pixel_bytes);
        if (end > before) {
          copy(input.data + row_start(g, line.image, depth, y) + (x + before - g.padding[2]) * g.channels, end - before,
               target + before * pixel_bytes);
        }
        if (pixels > end) std::memset(target + end * pixel_bytes, zero_point, (pixels - end) * pixel_bytes);
        target += pixels * pixel_bytes, left -= pixels;
      }
    }
  }

 private:
  void copy(const uint8_t* source, int64_t pixels, uint8_t* target) const {
    if (pixel_bytes == g.channels) return void(std::memcpy(target, source, pixels * pixel_bytes));
    for (int64_t i = 0; i < pixels; ++i) std::memcpy(target + i * pixel_bytes, source + i * g.channels, g.channels);
  }
};

}  // namespace pq
