// What attention to a KV cache does around its two products.
#pragma once

#include "activations.h"

namespace pq {
namespace {

constexpr float kInfinity = __builtin_inff();

float round_head(const float* row, int64_t size, float limit, int16_t* words) {
  constexpr float kLongest = 46'000;  // two rows of this length have a dot product that fits in 32 bits
  F32 peaks{}, squares{};
  for (int64_t i = 0; i < size; i += kLanes) peaks = max(peaks, magnitude(load<F32>(row + i)));
  const float peak = max(largest(peaks), 0x1p-100f), inverse = 1 / peak;
  for (int64_t i = 0; i < size; i += kLanes) {
    const F32 unit = load<F32>(row + i) * inverse;
    squares += unit * unit;  // NaN if a value is not finite
  }
  const float steps = min(limit, kLongest / __builtin_sqrtf(sum_lanes(squares))), factor = inverse * steps;
  for (int64_t i = 0; i < size; i += kLanes) store_words(words + i, round_to_int(load<F32>(row + i) * factor));
  return peak / steps;
}

// Scales the scores, hides those of the keys that the query does not see, and returns the largest.
template <bool kIsPlain>
PQ_INLINE float scale_scores(float* scores, const ScoreRow& given) {
  const ScoreRow row = given;
  const F32 hidden = splat(-kInfinity);
  I32 lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  F32 peaks[kWide] = {hidden, hidden, hidden, hidden};
  along_wide_row(row.count, [&]<int N>(Constant<N>, int64_t first, int columns) PQ_INLINED {
    auto values =
        each([&](F32 sum, F32 scale) { return (row.integers ? to_float(I32(sum)) : sum) * scale * row.scale; },
             read_floats<N>(scores, first, N * kLanes), read_floats<N>(row.key_scales, first, N * kLanes));
    if constexpr (!kIsPlain) {
      if (row.softcap) {
        values = tanh(each([inverse = 1 / row.softcap](F32 x) { return x * inverse; }, values));
        values = each([&](F32 x) { return x * row.softcap; }, values);
      }
      if (row.bias)
        values = each([](F32 x, F32 bias) { return x + bias; }, values, read_floats<N>(row.bias, first, columns));
      if (row.unpadded) {
        const Reader<Storage::kBytes> bools(Matrix{const_cast<uint8_t*>(row.unpadded)});
        values = each([&](F32 x, F32 seen) { return seen != 0.f ? x : hidden; }, values, bools.read<N>(first, columns));
      }
      PQ_FOR_UNROLLED (int v = 0; v < N; ++v) {
        const U32 place = U32(lanes + int32_t(first + v * kLanes - row.first_seen));
        values.vectors[v] = place < std::uint32_t(row.seen) ? values.vectors[v] : hidden;
      }
    }
    PQ_FOR_UNROLLED (int v = 0; v < N; ++v) peaks[v] = max(peaks[v], values.vectors[v]);
    store_floats(scores + first, values);
  });
  return max(-__FLT_MAX__, largest(max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3]))));
}

Softmax weigh_scores(float* scores, const ScoreRow& row) {
  const int64_t count = row.count;
  const bool is_plain = row.seen == count && count % kPanel == 0 && !row.softcap && !row.bias && !row.unpadded;
  const float peak = is_plain ? scale_scores<true>(scores, row) : scale_scores<false>(scores, row);
  F32 totals{}, sums{}, peaks{};
  along_wide_row(count, [&, scales = row.value_scales]<int N>(Constant<N>, int64_t first, int) PQ_INLINED {
    const auto powers = each([&](F32 x) { return max(splat(-60.f), (x - peak) * 1.442695041f); },
                             read_floats<N>(scores, first, N * kLanes));
    // What is hidden or negligible gets exactly zero, whatever its scale is.
    const auto chances = exp2_in_range(powers);
    const auto weights = each([](F32 power, F32 chance, F32 scale) { return power <= -60.f ? F32{} : chance * scale; },
                              powers, chances, read_floats<N>(scales, first, N * kLanes));
    PQ_FOR_UNROLLED (int v = 0; v < N; ++v)
      totals += chances.vectors[v], sums += weights.vectors[v], peaks = max(peaks, weights.vectors[v]);
    store_floats(scores + first, weights);
  });
  if (!row.integers) return {peak, sum_lanes(totals), 1};

  constexpr float kLargestSum = INT32_MAX / kLargestValue - kKeyBlock;  // rounding may add to each weight
  const float step = max(max(0x1p-126f, largest(peaks) * (1.f / INT16_MAX)), sum_lanes(sums) * (1 / kLargestSum));
  const F32 factor = splat(1 / step);
  for (int64_t i = 0; i < (count + kPanel - 1) / kPanel * kPanel; i += kLanes)
    store_words(reinterpret_cast<int16_t*>(scores) + i, round_to_int(load<F32>(scores + i) * factor));
  return {peak, sum_lanes(totals), step};
}

}  // namespace
}  // namespace pq
