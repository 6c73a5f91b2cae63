// Quantizes the float inputs of layers: each row to its own range, or all to 16 bits.
#pragma once

#include "epilogue.h"
#include "reductions.h"

namespace pq {
namespace {

// As choose_qparams_per_token_asymmetric does, but over all of float's range.
void quantize_rows(Dwords rows, int count, int64_t size, uint8_t* output, RowQParams* parameters) {
  const auto row_at = [&](int r) { return static_cast<const float*>(rows.data) + r * rows.stride; };
  // The range always holds zero, so the zeros that fill a short panel do no harm. As integers, NaNs and infinities lie
  // beyond all numbers of their sign, and without a sign the most negative float is the largest.
  I32 row_highs[kRowsAtOnce] = {};
  U32 row_lows[kRowsAtOnce] = {};
  for (int r = 0; r < count; ++r) {
    I32 highs{};
    U32 lows = U32(splat(-0.f));
    along_wide_row(size, [&, row = row_at(r)]<int N>(Constant<N>, int64_t i, int columns) PQ_INLINED {
      const auto values = read_floats<N>(row, i, columns);
      PQ_FOR_UNROLLED (int v = 0; v < N; ++v)
        highs = max(highs, I32(values.vectors[v])), lows = max(lows, U32(values.vectors[v]));
    });
    row_highs[r] = highs, row_lows[r] = lows;
  }
  Four high, low;
  reduce_four(row_highs, kLarger, &high), reduce_four(row_lows, kLarger, &low);

  // Halving is exact, and keeps the difference finite. The smallest normal number has a finite inverse.
  const Four zero_or_nan = high * 0.f + low * 0.f;
  const Four scales = max((high / 2 - low / 2) / 127.5f, Four{} + __FLT_MIN__), inverses = 1 / scales;
  const Four first = low / scales, last = high / scales, zero_points = first + last > 1 ? -first : 255 - last;
  for (int r = 0; r < count; ++r, output += size) {
    if (zero_or_nan[r] != 0) {
      __builtin_memset(output, 0, size), parameters[r] = {zero_or_nan[r], 0};
      continue;
    }
    const I32 zero_point = round_to_int(clamp(splat(zero_points[r]), 0, 255));
    const F32 inverse = splat(inverses[r]), shift = to_float(zero_point);
    parameters[r] = {scales[r], zero_point[0]};
    along_wide_row(size, [&, row = row_at(r)]<int N>(Constant<N>, int64_t i, int columns) PQ_INLINED {
      const auto values = read_floats<N>(row, i, columns);
      I32 codes[N];
      PQ_FOR_UNROLLED (int v = 0; v < N; ++v) {
        const F32 code = values.vectors[v] * inverse + shift;
        codes[v] = round_to_int(N == kWide && kBytes > 16 ? code : clamp(code, 0, 255));  // whole vectors saturate
      }
      store_codes(output + i, codes, columns);
    });
  }
}

// Calls `write(codes, index, columns)` for a few vectors of 16-bit codes at a time.
template <class Write>
PQ_INLINE void for_word_codes(const float* values, int64_t size, const WordQParams& q, Write write) {
  const F32 inverse = splat(1 / q.scale), first = splat(float(q.min - q.zero_point)),
            last = splat(float(q.max - q.zero_point));
  const I32 zero_point = splat(q.zero_point);
  along_wide_row(size, [&]<int N>(Constant<N>, int64_t i, int columns) PQ_INLINED {
    const auto floats = read_floats<N>(values, i, columns);
    I32 codes[N];
    PQ_FOR_UNROLLED (int v = 0; v < N; ++v)
      codes[v] = round_to_int(min(max(floats.vectors[v] * inverse, first), last)) + zero_point;
    write(codes, i, columns);
  });
}

void quantize_words(const float* values, int64_t size, const WordQParams& q, uint8_t* high, uint8_t* low) {
  for_word_codes(values, size, q, [&]<int N>(const I32(&codes)[N], int64_t i, int columns) PQ_INLINED {
    I32 highs[N], lows[N];
    PQ_FOR_UNROLLED (int v = 0; v < N; ++v) highs[v] = codes[v] >> 8, lows[v] = codes[v] & 255;
    store_codes(high + i, highs, columns), store_codes(low + i, lows, columns);
  });
}

void round_to_words(const float* values, int64_t size, const WordQParams& q, int16_t* words) {
  for_word_codes(values, size, q, [&]<int N>(const I32(&codes)[N], int64_t i, int columns) PQ_INLINED {
    int16_t spare[N * kLanes], *const target = columns == N * kLanes ? words + i : spare;
    if constexpr (N == 1) {
      store_words(target, codes[0] - 32768);
    } else {
      PQ_FOR_UNROLLED (int v = 0; v < N; v += 2)
        store_words(target + v * kLanes, codes[v] - 32768, codes[v + 1] - 32768);
    }
    if (columns < N * kLanes) __builtin_memcpy(words + i, spare, 2 * columns);
  });
}

}  // namespace
}  // namespace pq
