// Quantizes a row of activations to its own range, as choose_qparams_per_token_asymmetric does,
// but over all of float's range.
#pragma once

#include "epilogue.h"

namespace pq {
namespace {

RowQParams quantize_row(const float* row, int64_t size, uint8_t* output) {
  // The range always holds zero, so the zeros that fill a short panel do no harm.
  F32 lows[kWide] = {}, highs[kWide] = {}, poison[kWide] = {};
  along_wide_row(size, [&]<int N>(Constant<N>, int64_t i, int columns) PQ_INLINED {
    const auto values = read_floats<N>(row, i, columns);
    PQ_FOR_UNROLLED (int v = 0; v < N; ++v) {
      lows[v] = min(lows[v], values.vectors[v]);
      highs[v] = max(highs[v], values.vectors[v]);
      poison[v] += values.vectors[v] * 0.f;  // NaN if a value is not finite
    }
  });
  PQ_FOR_UNROLLED (int v = 1; v < kWide; ++v) {
    lows[0] = min(lows[0], lows[v]), highs[0] = max(highs[0], highs[v]), poison[0] += poison[v];
  }
  const float low = -largest(-lows[0]), high = largest(highs[0]), zero_or_nan = sum_lanes(poison[0]);
  if (zero_or_nan != 0) {
    __builtin_memset(output, 0, size);
    return {zero_or_nan, 0};
  }

  // Halving is exact, and keeps the difference finite. The smallest normal number has a finite inverse.
  const float scale = max((high / 2 - low / 2) / 127.5f, __FLT_MIN__);
  const bool from_low = low / scale + high / scale > 1;
  const int32_t zero_point = round_to_int(clamp(splat(from_low ? -low / scale : 255 - high / scale), 0, 255))[0];

  const F32 inverse = splat(1 / scale);
  along_wide_row(size, [&]<int N>(Constant<N>, int64_t i, int columns) PQ_INLINED {
    const auto values = read_floats<N>(row, i, columns);
    I32 codes[N];
    PQ_FOR_UNROLLED (int v = 0; v < N; ++v)
      codes[v] = round_to_int(clamp(values.vectors[v] * inverse + float(zero_point), 0, 255));
    store_codes(output + i, codes, columns);
  });
  return {scale, zero_point};
}

}  // namespace
}  // namespace pq
