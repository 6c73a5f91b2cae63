// A position in a batch of images.
#pragma once

#include "drivers.h"

namespace pq {

struct Pixel {
  int64_t image;
  Extent at;

  Pixel(int64_t index, const Extent& size)
      : image(index / volume(size)),
        at{index / size[2] / size[1] % size[0], index / size[2] % size[1], index % size[2]} {}

  void advance(const Extent& size) {
    for (int axis = 2; axis >= 0; --axis) {
      if (++at[axis] < size[axis]) return;
      at[axis] = 0;
    }
    ++image;
  }

  // The input coordinate that a tap of this output pixel's window reads. It may lie in the padding.
  int64_t source(const Geometry& g, int axis, int64_t tap = 0) const {
    return at[axis] * g.stride[axis] - g.padding[axis] + tap * g.dilation[axis];
  }
};

constexpr bool inside(int64_t coordinate, int64_t size) { return coordinate >= 0 && coordinate < size; }

// The index of an input row's first element.
constexpr int64_t row_start(const Geometry& g, int64_t image, int64_t depth, int64_t height) {
  return ((image * g.input[0] + depth) * g.input[1] + height) * g.input[2] * g.channels;
}

}  // namespace pq
