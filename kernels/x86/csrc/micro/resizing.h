// Bilinear interpolation: a resize's two passes, along a line and between two lines, and a single point.
#pragma once

#include "arithmetic.h"

namespace pq {
namespace {

PQ_INLINE F32 blend(F32 first, F32 second, float weight) { return first * (1 - weight) + second * weight; }

template <Storage kStorage>
PQ_INLINE void stretch_from(const Matrix& line, const Blend* blends, int64_t pixels, float* output) {
  const Reader<kStorage> reader(line);
  const int64_t channels = line.stride;
  for (const Blend* at = blends; at < blends + pixels; ++at, output += channels) {
    const Blend pixel = *at;
    along_row(channels, [&](int64_t c, int columns) PQ_INLINED {
      store_floats(output + c, each([&](F32 a, F32 b) { return blend(a, b, pixel.weight); },
                                    reader.read(pixel.first * channels + c, columns),
                                    reader.read(pixel.second * channels + c, columns)));
    });
  }
}

void stretch_line(const Matrix& line, const Blend* blends, int64_t pixels, float* output) {
  if (line.quantized) return stretch_from<Storage::kBytes>(line, blends, pixels, output);
  if (line.stride > 1) return stretch_from<Storage::kFloats>(line, blends, pixels, output);
  const float* const values = static_cast<const float*>(line.data);
  for (int64_t i = 0; i < pixels; ++i)
    output[i] = values[blends[i].first] * (1 - blends[i].weight) + values[blends[i].second] * blends[i].weight;
}

void blend_lines(const float* first, const float* second, float weight, int64_t size, float* output) {
  map_floats(size, output, [&](F32 a, F32 b) { return blend(a, b, weight); }, first, second);
}

void blend_corners(const float* const (&corners)[4], const float (&weights)[4], int64_t size, float* output) {
  const F32 w[4] = {splat(weights[0]), splat(weights[1]), splat(weights[2]), splat(weights[3])};
  map_floats(
      size, output, [&](F32 a, F32 b, F32 c, F32 d) { return a * w[0] + b * w[1] + c * w[2] + d * w[3]; }, corners[0],
      corners[1], corners[2], corners[3]);
}

}  // namespace
}  // namespace pq
