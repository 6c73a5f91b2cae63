// Depthwise convolution and pooling: each channel is reduced over a window of pixels.
#pragma once

#include "simd.h"

namespace pq {
namespace {

constexpr int kWords = 2 * kLanes;

// Sums Pixels pixels of kWords channels, two taps to each 16-bit multiply.
template <int Pixels>
PQ_INLINE void depthwise_pixels(const Windows& windows, const uint8_t* first, const int8_t* weights,
                                int64_t weight_stride, I32 start_low, I32 start_high, int32_t* tile) {
  I32 low[Pixels], high[Pixels];
  PQ_UNROLL for (int p = 0; p < Pixels; ++p) low[p] = start_low, high[p] = start_high;
  const auto add_taps = [&](int tap, auto second_of) __attribute__((always_inline)) {
    const int8_t* pair = weights + tap * weight_stride;
    const I16 weight = load_as_words(pair), next_weight = second_of(pair, weight_stride);
    const I16 low_weights = interleave_low(weight, next_weight), high_weights = interleave_high(weight, next_weight);
    const uint8_t* pixel = first + windows.offsets[tap];
    const int64_t distance = windows.offsets[min(tap + 1, windows.taps - 1)] - windows.offsets[tap];
    PQ_UNROLL for (int p = 0; p < Pixels; ++p, pixel += windows.pixel_stride) {
      const I16 value = load_as_words(pixel), next_value = second_of(pixel, distance);
      low[p] = add(low[p], multiply_words(interleave_low(value, next_value), low_weights));
      high[p] = add(high[p], multiply_words(interleave_high(value, next_value), high_weights));
    }
  };
  int tap = 0;
  for (; tap + 1 < windows.taps; tap += 2) add_taps(tap, [](auto* p, int64_t step) { return load_as_words(p + step); });
  if (tap < windows.taps) add_taps(tap, [](auto*, int64_t) { return I16{}; });
  PQ_UNROLL for (int p = 0; p < Pixels; ++p) store_deinterleaved(tile + p * kTileColumns, low[p], high[p]);
}

void depthwise(const Windows& windows, int channels, const int8_t* weights, int64_t weight_stride,
               const int32_t* weight_sums, int32_t zero_point, Tile& tile) {
  for (int c = 0; c < channels; c += kWords) {
    I32 start[2];  // in the order that interleaving gives
    PQ_UNROLL for (int i = 0; i < kWords / 4; ++i) {
      __builtin_memcpy(reinterpret_cast<char*>(&start[i % 2]) + i / 2 * 16, weight_sums + c + 4 * i, 16);
    }
    const I32 low = start[0] * -zero_point, high = start[1] * -zero_point;
    const auto first = [&](int pixel) { return windows.first + pixel * windows.pixel_stride + c; };
    int p = 0;
    for (; p + 4 <= windows.pixels; p += 4) {
      depthwise_pixels<4>(windows, first(p), weights + c, weight_stride, low, high, &tile.sums[p][c]);
    }
    for (; p < windows.pixels; ++p) {
      depthwise_pixels<1>(windows, first(p), weights + c, weight_stride, low, high, &tile.sums[p][c]);
    }
  }
}

// Handles whole Vectors from channel `c` on, and returns the first channel that is left.
template <class Vector>
PQ_INLINE int64_t max_vectors(const uint8_t* const* taps, int64_t count, int64_t c, int64_t channels, uint8_t* output) {
  for (; c + int64_t(sizeof(Vector)) <= channels; c += sizeof(Vector)) {
    Vector peak{};
    for (int64_t t = 0; t < count; ++t) peak = max(peak, load<Vector>(taps[t] + c));
    store(output + c, peak);
  }
  return c;
}

void max_taps(const uint8_t* const* taps, int64_t count, int64_t channels, uint8_t* output) {
  int64_t c = max_vectors<U8>(taps, count, 0, channels, output);
  c = max_vectors<Bytes16>(taps, count, c, channels, output);
  max_vectors<uint8_t>(taps, count, c, channels, output);
}

void sum_taps(const uint8_t* const* taps, int64_t count, int64_t first, int channels, int32_t* sums) {
  int c = 0;
  for (; c + kLanes <= channels; c += kLanes) {
    I32 sum{};
    for (int64_t t = 0; t < count; ++t) sum += load_as_ints(taps[t] + first + c);
    store(sums + c, sum);
  }
  for (; c < channels; ++c) {
    sums[c] = 0;
    for (int64_t t = 0; t < count; ++t) sums[c] += taps[t][first + c];
  }
}

}  // namespace
}  // namespace pq
