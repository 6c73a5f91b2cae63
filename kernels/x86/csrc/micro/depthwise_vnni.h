// Depthwise convolution with VNNI. A column of three taps becomes one dword for each channel, and serves every
// window of a strip that it lies in.
#pragma once

#include "simd.h"

namespace pq {
namespace {

template <class Body>
PQ_INLINE void with_size(int size, Body body) {
  with_constant<3>(size / 2, [&](auto reach) { body(std::integral_constant<int, 2 * reach + 1>()); });
}

void stack_taps(int size, int64_t channels, const TapPair* weights, int32_t* stacked) {
  constexpr int kHalf = kPanel / 2;
  typedef std::uint16_t Pairs __attribute__((vector_size(2 * kHalf)));
  typedef std::uint32_t Stack __attribute__((vector_size(4 * kHalf)));
  with_size(size, [&](auto known) {
    constexpr int kSize = known, kTaps = stacked_taps(kSize);
    for (int64_t c = 0; c < channels; c += kHalf) {
      const TapPair* const pairs = weights + c / kTileColumns * ((kSize * kSize + 1) / 2);
      const int64_t half = c / kHalf % 2, at = c / kPanel % kTilePanels * kPanel;
      PQ_UNROLL for (int i = 0; i < kTaps; ++i) {
        Stack stack{};
        PQ_UNROLL for (int line = 0; line < kStackedLines; ++line) {
          const int tap = (i / kSize * kStackedLines + line) * kSize + i % kSize;
          const auto part = [&](int which) { return load<Pairs>(pairs[tap / 2].weights[half][which] + at) >> tap % 2 * 8; };
          if (tap < kSize * kSize) stack |= __builtin_convertvector((part(0) * 16 + part(1)) & 255, Stack) << 8 * line;
        }
        store(stacked + (c / kPanel * kTaps + i) * kPanel + half * kHalf, stack);
      }
    }
  });
}

// Each lane gets its channel's byte from each of so many lines. Its other bytes meet zero weights.
PQ_INLINE I32 stack_bytes(const uint8_t* pixel, int64_t line_bytes, int lines) {
#if PQ_BITS == 512 && !defined(PQ_EMULATE)
  const Register own = Register(I32{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x01010101);
  const auto line = [&](int i) { return _mm512_broadcast_i32x4(load<__m128i>(pixel + i * line_bytes)); };
  Register stack = _mm512_shuffle_epi8(line(0), own);
  PQ_UNROLL for (int i = 1; i < lines; ++i) stack = _mm512_mask_shuffle_epi8(stack, 0x1111'1111'1111'1111ull << i, line(i), own);
#else
  I32 stack{};
  PQ_UNROLL for (int i = 0; i < lines; ++i) stack |= load_as_ints(pixel + i * line_bytes) << 8 * i;
#endif
  return I32(stack);
}

template <int Size, int Stride>
PQ_INLINE void sum_strip(const Strips& strips, const uint8_t* corner, const int32_t* stacked, I32 start, int32_t* tile) {
  I32 sums[kStrip];
  PQ_UNROLL for (I32& sum : sums) sum = start;
  PQ_UNROLL for (int line = 0; line < Size; line += kStackedLines) {
    I32 weights[Size];
    PQ_UNROLL for (int x = 0; x < Size; ++x, stacked += kPanel) weights[x] = load<I32>(stacked);
    const uint8_t* pixel = corner + line * strips.line_bytes;
    PQ_UNROLL for (int x = 0; x < (kStrip - 1) * Stride + Size; ++x, pixel += strips.pixel_bytes) {
      asm("" : "+r"(pixel));  // or the compiler keeps the offset of every tap, on the stack
      const I32 column = stack_bytes(pixel, strips.line_bytes, min(kStackedLines, Size - line));
      PQ_UNROLL for (int p = 0; p < kStrip; ++p) {
        if (const int tap = x - p * Stride; tap >= 0 && tap < Size) sums[p] = add_byte_products(sums[p], column, weights[tap]);
      }
    }
  }
  PQ_UNROLL for (int p = 0; p < kStrip; ++p) store(tile + p * kTileColumns, sums[p]);
}

template <int Size, int Stride>
void sum_strips(const Strips strips, int channels, const int32_t* stacked, const int32_t* weight_sums, int32_t zero_point, Tile& tile) {
  for (int c = 0; c < channels; c += kLanes) {
    const int32_t* const weights = stacked + c / kPanel * stacked_taps(Size) * kPanel + c % kPanel;
    const I32 start = load<I32>(weight_sums + c) * -zero_point;
    for (int i = 0; i < strips.count; ++i) {  // each strip overwrites what the one before had too many
      sum_strip<Size, Stride>(strips, strips.first + strips.corners[i] + c, weights, start, &tile.sums[strips.rows[i]][c]);
    }
  }
}

void depthwise_strips(const Strips& strips, int channels, const int32_t* stacked, const int32_t* weight_sums, int32_t zero_point,
                      Tile& tile) {
  with_size(strips.size, [&](auto size) {
    (strips.stride == 1 ? sum_strips<size, 1> : sum_strips<size, 2>)(strips, channels, stacked, weight_sums, zero_point, tile);
  });
}

}  // namespace
}  // namespace pq
