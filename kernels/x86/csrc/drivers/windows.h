// Copies the windows of a convolution's output pixels to the rows of a matrix.
#pragma once

#include <cstring>

#include "pixel.h"

namespace pq {

// Windows that lie wholly inside the image, with adjacent taps, are a few runs of bytes at fixed distances.
// Short runs are copied in whole vectors, so up to kChunk bytes past each are read and written too.
class InnerWindows {
 public:
  InnerWindows(const Activations& input, const Geometry& g, int64_t groups)
      : g_(g), data_(input.data), line_(g.kernel[2] * g.channels), adjacent_(groups == 1 && g.dilation[2] == 1),
        last_corner_(row_start(g, g.batch, 0, 0) - kChunk - line_ -
                     row_start(g, 0, (g.kernel[0] - 1) * g.dilation[0], (g.kernel[1] - 1) * g.dilation[1])) {}

  bool copy(const Pixel& pixel, uint8_t* target) const {
    bool is_inner = adjacent_;
    for (int axis = 0; axis < 3; ++axis) {
      is_inner &= (pixel.source(g_, axis) >= 0) & (pixel.source(g_, axis, g_.kernel[axis] - 1) < g_.input[axis]);
    }
    const int64_t corner = row_start(g_, pixel.image, pixel.source(g_, 0), pixel.source(g_, 1)) + pixel.source(g_, 2) * g_.channels;
    if (!is_inner || corner > last_corner_) return false;
    const int64_t line = line_, planes = g_.kernel[0], lines = g_.kernel[1];
    const int64_t plane_step = row_start(g_, 0, g_.dilation[0], 0), line_step = row_start(g_, 0, 0, g_.dilation[1]);
    for (int64_t i = 0; i < planes; ++i) {
      const uint8_t* source = data_ + corner + i * plane_step;
      for (int64_t j = 0; j < lines; ++j, source += line_step, target += line) {
        if (line > 2 * kChunk) {
          std::memcpy(target, source, line);
          continue;
        }
        std::memcpy(target, source, kChunk);
        if (line > kChunk) std::memcpy(target + kChunk, source + kChunk, kChunk);
      }
    }
    return true;
  }

 private:
  const Geometry g_;
  const uint8_t* const data_;
  const int64_t line_;
  const bool adjacent_;
  const int64_t last_corner_;
};

inline void copy_taps(const Activations& input, const Geometry& g, const Pixel& pixel, int64_t first_channel, int64_t channels,
               uint8_t* target) {
  for (Pixel tap(0, g.kernel); tap.image == 0; tap.advance(g.kernel), target += channels) {
    const int64_t depth = pixel.source(g, 0, tap.at[0]), height = pixel.source(g, 1, tap.at[1]), width = pixel.source(g, 2, tap.at[2]);
    if (inside(depth, g.input[0]) && inside(height, g.input[1]) && inside(width, g.input[2])) {
      std::memcpy(target, input.data + row_start(g, pixel.image, depth, height) + width * g.channels + first_channel, channels);
    } else {
      std::memset(target, input.zero_point_of(pixel.image), channels);
    }
  }
}

// Copies one group's channels of the windows of `count` output pixels to rows. Needs kChunk spare bytes.
inline void gather_windows(const Activations& input, const Geometry& g, int64_t groups, int64_t group, int64_t first,
                    int64_t count, uint8_t* rows, int64_t stride) {
  const InnerWindows inner(input, g, groups);
  const int64_t channels = g.channels / groups, depth = volume(g.kernel) * channels;
  Pixel pixel(first, g.output);
  for (int64_t r = 0; r < count; ++r, pixel.advance(g.output), rows += stride) {
    if (!inner.copy(pixel, rows)) copy_taps(input, g, pixel, group * channels, channels, rows);
    std::memset(rows + depth, 0, kChunk);  // stale bytes would meet zero weights, but would raise the row's peak
  }
}

}  // namespace pq
