// The input and output transforms of Winograd's F(4x4, 3x3), in integers. drivers/winograd.cpp explains them.
#pragma once

#include "simd.h"

namespace pq {
namespace {

// A line grows at most tenfold, so two passes take a byte to at most 25,500.
PQ_INLINE void transform_input_line(I16 (&d)[6]) {
  const I16 even = d[4] - d[2], odd = d[3] - d[1];
  const I16 even_four = d[4] - d[2] * 4, odd_four = d[3] - d[1] * 4;
  d[0] = (d[0] - d[2]) * 4 + even, d[5] = (d[1] - d[3]) * 4 + d[5] - d[3];
  d[1] = even_four + odd_four, d[2] = even_four - odd_four;
  d[3] = even + odd * 2, d[4] = even - odd * 2;
}

void winograd_input(const uint8_t* const* pixels, int64_t channels, int16_t* output, int64_t point_stride) {
  for (int64_t c = 0; c < channels; c += 2 * kLanes) {
    I16 halfway[6][6], line[6];
    for (int y = 0; y < 6; ++y) {
      PQ_FOR_UNROLLED (int x = 0; x < 6; ++x) line[x] = load_as_words(pixels[6 * y + x] + c);
      transform_input_line(line);
      PQ_FOR_UNROLLED (int x = 0; x < 6; ++x) halfway[x][y] = line[x];
    }
    for (int x = 0; x < 6; ++x) {
      PQ_FOR_UNROLLED (int y = 0; y < 6; ++y) line[y] = halfway[x][y];
      transform_input_line(line);
      PQ_FOR_UNROLLED (int y = 0; y < 6; ++y) store(output + (6 * y + x) * point_stride + c, line[y]);
    }
  }
}

// Leaves four values at the front of the line.
PQ_INLINE void transform_output_line(U32 (&m)[6]) {
  const U32 near_sum = m[1] + m[2], near_difference = m[1] - m[2], far_sum = m[3] + m[4], far_difference = m[3] - m[4];
  m[0] += near_sum + far_sum;
  m[1] = near_difference + far_difference * 2;
  m[2] = near_sum + far_sum * 4;
  m[3] = near_difference + far_difference * 8 + m[5] * 4;
}

void winograd_output(const int32_t* products, int64_t point_stride, int columns, const int32_t* weight_sums,
                     int32_t zero_point, int height, int width, Tile& tile) {
  constexpr std::uint32_t kInverseOfNine = 0x38e38e39;  // modulo 2^32
  for (int c = 0; c < columns; c += kLanes) {
    U32 halfway[4][6], line[6];
    for (int x = 0; x < 6; ++x) {
      PQ_FOR_UNROLLED (int y = 0; y < 6; ++y) line[y] = load<U32>(products + (6 * y + x) * point_stride + c);
      transform_output_line(line);
      PQ_FOR_UNROLLED (int y = 0; y < 4; ++y) halfway[y][x] = line[y];
    }
    const I32 offset = load<I32>(weight_sums + c) * zero_point;
    for (int y = 0; y < height; ++y) {  // each row overwrites what the one before had too many
      PQ_FOR_UNROLLED (int x = 0; x < 6; ++x) line[x] = halfway[y][x];
      transform_output_line(line);
      PQ_FOR_UNROLLED (int x = 0; x < 4; ++x)
        store(&tile.sums[y * width + x][c], (I32(line[x] * kInverseOfNine) >> 6) - offset);
    }
  }
}

}  // namespace
}  // namespace pq
