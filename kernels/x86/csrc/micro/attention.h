// What attention to a KV cache does around its two products.
#pragma once

#include "activations.h"

namespace pq {
namespace {

constexpr float kInfinity = __builtin_inff();

void rotate_head(const float* x, const float* cos, const float* sin, int64_t half, float* y) {
  const auto turn = [&]<class T>(T, int64_t i) PQ_INLINED {
    const T first = load<T>(x + i), second = load<T>(x + half + i);
    store(y + i, first * load<T>(cos + i) - second * load<T>(sin + i));
    store(y + half + i, second * load<T>(cos + half + i) + first * load<T>(sin + half + i));
  };
  int64_t i = 0;
  for (; i + kLanes <= half; i += kLanes) turn(F32(), i);
  for (; i < half; ++i) turn(float(), i);
}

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
    auto values = each(
        [&](F32 sum, F32 scale) { return (kIsPlain || row.integers ? to_float(I32(sum)) : sum) * scale * row.scale; },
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

// To within 8e-5, which is all that weights of 16 bits can hold.
template <int N>
PQ_INLINE Values<N> rough_exp2(Values<N> x) {
  constexpr float kFraction[] = {5.517166e-2f, 2.426111e-1f, 6.932610e-1f, 9.999281e-1f};
  return each(times_power_of_two, polynomial(each([](F32 v) { return v - nearest_whole(v); }, x), kFraction), x);
}

// Replaces scaled scores by their weights. For integers, it also chooses the step.
template <bool kIntegers>
PQ_INLINE Softmax exponentiate_scores(float* scores, int64_t count, float peak, const float* value_scales) {
  F32 totals{}, sums{}, peaks{};
  along_wide_row(count, [&]<int N>(Constant<N>, int64_t first, int) PQ_INLINED {
    const auto powers = each([&](F32 x) { return max(splat(-60.f), (x - peak) * 1.442695041f); },
                             read_floats<N>(scores, first, N * kLanes));
    // What is hidden or negligible gets exactly zero, whatever its scale is.
    const auto chances = kIntegers ? rough_exp2(powers) : exp2_in_range(powers);
    const auto weights = each([](F32 power, F32 chance, F32 scale) { return power <= -60.f ? F32{} : chance * scale; },
                              powers, chances, read_floats<N>(value_scales, first, N * kLanes));
    PQ_FOR_UNROLLED (int v = 0; v < N; ++v)
      totals += chances.vectors[v], sums += weights.vectors[v], peaks = max(peaks, weights.vectors[v]);
    store_floats(scores + first, weights);
  });
  if (!kIntegers) return {peak, sum_lanes(totals), 1};
  constexpr float kLargestSum = INT32_MAX / kLargestValue - kKeyBlock;  // rounding may add to each weight
  const float step = max(max(0x1p-126f, largest(peaks) * (1.f / INT16_MAX)), sum_lanes(sums) * (1 / kLargestSum));
  return {peak, sum_lanes(totals), step};
}

PQ_INLINE void round_weights(float* weights, int64_t count, float step) {
  const F32 factor = splat(1 / step);
  int16_t* const words = reinterpret_cast<int16_t*>(weights);
  const auto rounded = [&](int64_t i) { return round_to_int(load<F32>(weights + i) * factor); };
  int64_t i = 0;
  _Pragma("GCC unroll 2") for (; i + 2 * kLanes <= count; i += 2 * kLanes)
      store_words(words + i, rounded(i), rounded(i + kLanes));
  for (; i < (count + kPanel - 1) / kPanel * kPanel; i += kLanes) store_words(words + i, rounded(i));
}

// A row's pass waits for the sums of its last one, so the other rows take their turns in between.
void weigh_scores(float* scores, int64_t stride, const ScoreRow* rows, int count, Softmax* results) {
  for (int r = 0; r < count; ++r) {
    const ScoreRow& row = rows[r];
    const bool is_whole = row.seen == row.count && row.count % kPanel == 0;
    results[r].peak = is_whole && row.integers && !row.softcap && !row.bias && !row.unpadded
                          ? scale_scores<true>(scores + r * stride, row)
                          : scale_scores<false>(scores + r * stride, row);
  }
  for (int r = 0; r < count; ++r) {
    const ScoreRow& row = rows[r];
    results[r] = row.integers
                     ? exponentiate_scores<true>(scores + r * stride, row.count, results[r].peak, row.value_scales)
                     : exponentiate_scores<false>(scores + r * stride, row.count, results[r].peak, row.value_scales);
  }
  for (int r = 0; r < count && rows[r].integers; ++r)
    round_weights(scores + r * stride, rows[r].count, results[r].step);
}

void join_partials(Partial* partials, const Softmax* others, const void* sums, bool integers, int count,
                   int64_t width) {
  const int64_t stride = sizeof(Partial) + width * sizeof(float);
  for (int r = 0; r < count; ++r) {
    Partial& own = *reinterpret_cast<Partial*>(reinterpret_cast<char*>(partials) + r * stride);
    const Softmax other = others[r];
    const F32 rise = splat(other.peak - own.peak), one = splat(1.f);
    const F32 lower = exp2_in_range(Values<1>{max(splat(-86.f), magnitude(rise) * -1.442695041f)}).vectors[0];
    const F32 old = rise > 0.f ? lower : one, added = rise > 0.f ? one : lower;
    own.peak = max(other.peak, own.peak), own.total = own.total * old[0] + other.total * added[0];
    float* const values = reinterpret_cast<float*>(&own + 1);
    for (int64_t i = 0; i < width; i += kLanes) {
      const F32 sum = load<F32>(static_cast<const float*>(sums) + r * width + i);
      store(values + i, load<F32>(values + i) * old + (integers ? to_float(I32(sum)) : sum) * other.step * added);
    }
  }
}

}  // namespace
}  // namespace pq
