// What attention in 16 bits does around its two products. AttentionKernel has the layouts.
#pragma once

#include "dense.h"
#include "reductions.h"

namespace pq {
namespace {

// A format says how a float becomes 16 bits, sign-extended, and how pairs of those are multiplied and summed.
struct Int16 {
  using Sum = I32;
  static PQ_INLINE I32 narrow(F32 x) { return round_to_int(x); }
  static PQ_INLINE I32 add_products(I32 sums, I32 a, I32 b) { return add_word_products(sums, a, b); }
};

constexpr float kLargestWord = 32'700;  // which leaves room for the roundings on the way
constexpr float kTiny = 0x1p-100f;      // has a finite inverse, also when scaled by a word

PQ_INLINE F32 as_floats(I32 sums) { return to_float(sums); }
PQ_INLINE F32 as_floats(F32 sums) { return sums; }
PQ_INLINE int64_t whole_words(int64_t count) { return (count + kWordUnit - 1) / kWordUnit * kWordUnit; }

template <class Format>
PQ_INLINE I32 pack_words(F32 first, F32 second) {
  int16_t words[2 * kLanes];
  store_words(words, Format::narrow(first), Format::narrow(second));
  return load<I32>(words);
}

// Reads features of a head's rows, with zeros past the last. Bytes lose their zero point, and are not scaled.
template <bool kQuantized, bool kIsWhole>
struct FeatureReader {
  static constexpr bool kIsExact = kQuantized;
  const void* const* starts;
  int64_t features;
  int32_t zero_point;

  PQ_INLINE F32 operator()(int64_t row, int64_t first) const {
    const int count = kIsWhole ? kLanes : min<int64_t>(kLanes, features - first);
    if (count <= 0) return F32{};
    if constexpr (kQuantized) {
      const uint8_t* const bytes = static_cast<const uint8_t*>(starts[row]) + first;
      if (kIsWhole) return to_float(load_as_ints(bytes) - zero_point);
      const Bytes16 some = load_first<Bytes16>(bytes, count);
      return to_float((load_as_ints(reinterpret_cast<const uint8_t*>(&some)) - zero_point) & (lane_numbers() < count));
    }
    const float* const floats = static_cast<const float*>(starts[row]) + first;
    return kIsWhole ? load<F32>(floats) : load_first<F32>(floats, 4 * count);
  }
};

template <class Body>
PQ_INLINE void with_reader(const HeadRows& rows, Body body) {
  const auto call = [&]<bool kQuantized>() PQ_INLINED {
    if (rows.features % kWordUnit == 0)
      return body(FeatureReader<kQuantized, true>{rows.starts, rows.features, rows.format.zero_point});
    body(FeatureReader<kQuantized, false>{rows.starts, rows.features, rows.format.zero_point});
  };
  rows.format.quantized ? call.template operator()<true>() : call.template operator()<false>();
}

// Compared as integers, a NaN is the largest magnitude, and so it stays.
PQ_INLINE F32 larger_magnitude(F32 peak, F32 x) { return F32(max(I32(peak), I32(magnitude(x)))); }

// Each feature fills the range that keeps a product with any query of kLargestWord's length within 32 bits.
template <class Format>
void pack_keys(const HeadRows& keys, int32_t* packed, float* steps) {
  const int64_t depth = whole_words(keys.features), count = keys.count;
  const float limit = min(kLargestWord, 65'000 / __builtin_sqrtf(keys.features) - 1);
  with_reader(keys, [&](const auto read) {
    for (int64_t first = 0; first < depth; first += 2 * kLanes) {
      F32 factors[2] = {splat(1.f), splat(1.f)}, peaks[2] = {splat(kTiny), splat(kTiny)};
      for (int64_t key = 0; !read.kIsExact && key < count; ++key) {
        PQ_FOR_UNROLLED (int v = 0; v < 2; ++v) peaks[v] = larger_magnitude(peaks[v], read(key, first + v * kLanes));
      }
      PQ_FOR_UNROLLED (int v = 0; v < 2; ++v) {
        if (!read.kIsExact) factors[v] = limit / peaks[v];
        store(steps + first + v * kLanes, read.kIsExact ? splat(keys.format.scale) : peaks[v] * (1 / limit));
      }
      for (int64_t key = 0; key < count; key += kPanel) {
        I32 rows[kPanel];
        PQ_FOR_UNROLLED (int r = 0; r < kPanel; ++r)
          rows[r] = pack_words<Format>(read(key + r, first) * factors[0], read(key + r, first + kLanes) * factors[1]);
        transpose_panel({rows, kLanes}, kPanel, kLanes, packed + (key * depth + first * kPanel) / 2);
      }
    }
  });
}

// Weights are not negative, so a block's sum lies between those of its negative and of its positive values.
template <class Format>
void pack_values(const HeadRows& values, int block_keys, int32_t* packed, float* steps) {
  const int64_t width = whole_words(values.features), count = values.count;
  with_reader(values, [&](const auto read) {
    for (int64_t first = 0; first < width; first += 2 * kLanes) {
      F32 factors[2] = {splat(1.f), splat(1.f)}, bounds[2] = {splat(kTiny), splat(kTiny)};
      for (int64_t block = 0; !read.kIsExact && block < count; block += block_keys) {
        F32 sums[2] = {}, sizes[2] = {};
        for (int64_t key = block; key < min(count, block + block_keys); key += 2) {
          PQ_FOR_UNROLLED (int v = 0; v < 2; ++v) {
            const F32 even = read(key, first + v * kLanes), odd = read(key + 1, first + v * kLanes);
            sums[v] += even + odd, sizes[v] += magnitude(even) + magnitude(odd);
            bounds[v] = larger_magnitude(bounds[v], max(magnitude(even), magnitude(odd)));
          }
        }
        PQ_FOR_UNROLLED (int v = 0; v < 2; ++v)  // the larger of the two sums may be twice a word
          bounds[v] = larger_magnitude(bounds[v], (sizes[v] + magnitude(sums[v])) * 0.25f);
      }
      PQ_FOR_UNROLLED (int v = 0; v < 2; ++v) {
        if (!read.kIsExact) factors[v] = kLargestWord / bounds[v];
        store(steps + first + v * kLanes, read.kIsExact ? splat(values.format.scale) : bounds[v] * (1 / kLargestWord));
      }
      for (int64_t key = 0; key < count; key += 2) {
        PQ_FOR_UNROLLED (int v = 0; v < 2; ++v) {
          const int64_t at = first + v * kLanes;
          const U32 even = U32(Format::narrow(read(key, at) * factors[v])),
                    odd = U32(Format::narrow(read(key + 1, at) * factors[v]));
          store(packed + key / 2 * width + at, (even & 0xffff) | odd << 16);
        }
      }
    }
  });
}

// Each row of floats gets a length of kLargestWord.
template <class Format>
void pack_queries(const HeadRows& queries, const float* key_steps, float scale, int32_t* packed, float* steps) {
  const int64_t depth = whole_words(queries.features);
  const int count = queries.count;
  const float sign = scale < 0 ? -1 : 1;
  with_reader(queries, [&](const auto read) {
    const auto scaled = [&](int row, int64_t at) PQ_INLINED {
      return read.kIsExact ? read(row, at) : read(row, at) * load<F32>(key_steps + at);
    };
    float factors[kTileRows] = {};
    for (int row = 0; !read.kIsExact && row < count; row += 4) {
      F32 squares[4] = {};
      for (int64_t at = 0; at < depth; at += kLanes) {
        PQ_FOR_UNROLLED (int r = 0; r < 4; ++r) {
          const F32 x = scaled(min(row + r, count - 1), at);
          squares[r] += x * x;
        }
      }
      reduce_four(squares, kSum, factors + row);
    }
    for (int row = 0; row < count; row += kLanes) {
      const F32 squares = load<F32>(factors + row), lengths = square_root(squares + kTiny) + squares * 0.f;
      store(factors + row, read.kIsExact ? splat(sign) : sign * kLargestWord / lengths);
      store(steps + row, (read.kIsExact ? splat(queries.format.scale * key_steps[0]) : lengths * (1 / kLargestWord)) *
                             (sign * scale));
    }
    for (int row = 0; row < count; ++row) {
      for (int64_t at = 0; at < depth; at += 2 * kLanes) {
        store(packed + (row * depth + at) / 2,
              pack_words<Format>(scaled(row, at) * factors[row], scaled(row, at + kLanes) * factors[row]));
      }
    }
  });
}

// kLargestWord * 2^x to within 8e-5, for x up to 0.
template <int N>
PQ_INLINE Values<N> weights_of(Values<N> x) {
  constexpr float k = kLargestWord;
  x = each([](F32 v) { return max(v, splat(-60.f)); }, x);  // subnormals would be slow
#if PQ_BITS == 512 && !defined(PQ_EMULATE)
  // Both instructions round down.
  constexpr float kFraction[] = {k * 7.802452e-2f, k * 2.260672e-1f, k * 6.958335e-1f, k * 9.999252e-1f};
  const auto fractions =
      each([](F32 v) { return F32(_mm512_reduce_ps(v, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)); }, x);
  return each([](F32 p, F32 v) { return F32(_mm512_scalef_ps(p, v)); }, polynomial(fractions, kFraction), x);
#else
  constexpr float kFraction[] = {k * 5.517166e-2f, k * 2.426111e-1f, k * 6.932610e-1f, k * 9.999281e-1f};
  constexpr float kRounder = 12582912.f;  // a sum with it has the nearest whole number in its low bits
  const auto wholes = each([](F32 v) { return v + kRounder; }, x);
  const auto fractions = each([](F32 v, F32 whole) { return v - (whole - kRounder); }, x, wholes);
  return each([](F32 p, F32 whole) { return F32(U32(p) + (U32(whole) << 23)); }, polynomial(fractions, kFraction),
              wholes);
#endif
}

// Without a mask the largest product has the largest score, so the products stay as they are.
template <class Sum>
PQ_INLINE void find_peaks(const ScoreBlock& block, float* peaks) {
  for (int row = 0; row < block.rows; row += 4) {
    const int32_t* const products = block.products + row * block.stride;
    Sum largest[4];
    PQ_FOR_UNROLLED (int r = 0; r < 4; ++r) largest[r] = load<Sum>(products + r * block.stride);
    for (int key = kLanes; key < block.keys; key += kLanes) {
      PQ_FOR_UNROLLED (int r = 0; r < 4; ++r)
        largest[r] = max(largest[r], load<Sum>(products + r * block.stride + key));
    }
    reduce_four(largest, kLarger, peaks + row);
  }
  for (int row = 0; row < block.rows; row += kLanes) store(peaks + row, as_floats(load<Sum>(peaks + row)));
}

// Replaces products by scores, and finds the largest of each row.
template <class Sum, Storage kMask>
PQ_INLINE void mask_scores(const ScoreBlock& block, float* peaks) {
  const F32 hidden = splat(-__builtin_inff());
  const int plain_keys = min<int64_t>(block.keys, max<int64_t>(block.seen, 0)) / kLanes * kLanes;
  for (int row = 0; row < block.rows; row += 4) {
    F32 largest[4], steps[4];
    int64_t starts[4];
    PQ_FOR_UNROLLED (int r = 0; r < 4; ++r) {
      largest[r] = splat(-__FLT_MAX__), steps[r] = splat(block.steps[row + r]);
      starts[r] = min(row + r, block.rows - 1) * block.mask_stride;
    }
    const auto take = [&](int key, bool is_plain) PQ_INLINED {
      const int count = is_plain ? kLanes : min(kLanes, block.keys - key);
      PQ_FOR_UNROLLED (int r = 0; r < 4; ++r) {
        int32_t* const at = block.products + (row + r) * block.stride + key;
        F32 score = as_floats(load<Sum>(at)) * steps[r];
        if constexpr (kMask == Storage::kFloats) {
          const float* const added = block.mask.floats + starts[r] + key;
          score += is_plain ? load<F32>(added) : load_first<F32>(added, 4 * count);
        } else if constexpr (kMask == Storage::kBytes) {
          const uint8_t* const bools = block.mask.bools + starts[r] + key;
          const Bytes16 some = is_plain ? Bytes16{} : load_first<Bytes16>(bools, count);
          score = load_as_ints(is_plain ? bools : reinterpret_cast<const uint8_t*>(&some)) != 0 ? score : hidden;
        }
        if (!is_plain) score = lane_numbers() < int(min<int64_t>(count, block.seen + row + r - key)) ? score : hidden;
        largest[r] = max(score, largest[r]);
        store(at, score);
      }
    };
    for (int key = 0; key < plain_keys; key += kLanes) take(key, true);
    for (int key = plain_keys; key < block.keys; key += kLanes) take(key, false);
    reduce_four(largest, kLarger, peaks + row);
  }
}

// Replaces each value by the weight of (value - peak) * factor, and sums the weights as they were rounded.
template <class Format, class Value>
PQ_INLINE void store_weights(const ScoreBlock& block, const float* peaks, const float* factors, float* totals) {
  using Sum = typename Format::Sum;
  const I32 ones = pack_words<Format>(splat(1.f), splat(1.f));
  for (int row = 0; row < block.rows; row += 4) {
    int32_t* const corner = block.products + row * block.stride;
    Sum sums[4] = {};
    F32 own_peaks[4], own_factors[4];
    PQ_FOR_UNROLLED (int r = 0; r < 4; ++r)
      own_peaks[r] = splat(peaks[row + r]), own_factors[r] = splat(factors[row + r]);
    // Takes one or two vectors of each row, of which `count` lanes have keys.
    const auto take = [&]<int kVectors>(Constant<kVectors>, int key, int count) PQ_INLINED {
      constexpr int kRows = kBytes == 64 ? 4 : 2;  // whose steps fit in the registers
      PQ_FOR_UNROLLED (int first = 0; first < 4; first += kRows) {
        Values<kRows * kVectors> x;
        PQ_FOR_UNROLLED (int i = 0; i < kRows * kVectors; ++i) {
          const int r = first + i / kVectors;
          x.vectors[i] =
              (as_floats(load<Value>(corner + r * block.stride + key + i % kVectors * kLanes)) - own_peaks[r]) *
              own_factors[r];
        }
        x = weights_of(x);
        PQ_FOR_UNROLLED (int i = 0; i < kRows; ++i) {
          F32 pair[2] = {x.vectors[i * kVectors], kVectors == 2 ? x.vectors[(i + 1) * kVectors - 1] : F32{}};
          if (count < kVectors * kLanes)
            pair[kVectors - 1] = lane_numbers() < count - (kVectors - 1) * kLanes ? pair[kVectors - 1] : F32{};
          const I32 words = pack_words<Format>(pair[0], pair[1]);
          sums[first + i] = Format::add_products(sums[first + i], words, ones);
          store(corner + (first + i) * block.stride + key / 2, words);
        }
      }
    };
    int key = 0;
    for (; key + 2 * kLanes <= block.keys; key += 2 * kLanes) take(Constant<2>(), key, 2 * kLanes);
    if (const int left = block.keys - key; left > kLanes)
      take(Constant<2>(), key, left);
    else if (left > 0)
      take(Constant<1>(), key, left);
    reduce_four(sums, kSum, totals + row);
  }
}

template <class Format>
void weigh(const ScoreBlock& given, RunningSoftmax& softmax) {
  using Sum = typename Format::Sum;
  constexpr float kLog2OfE = 1.442695041f;
  const ScoreBlock block = given;
  const bool is_plain = !block.mask.floats && !block.mask.bools && block.seen >= block.keys;
  alignas(64) float peaks[kTileRows], factors[kTileRows], totals[kTileRows];
  for (int row = 0; row < block.rows; row += kLanes) {
    store(peaks + row, F32{}), store(totals + row, F32{});
    store(factors + row, is_plain ? load<F32>(block.steps + row) * kLog2OfE : splat(kLog2OfE));
  }
  if (is_plain) {
    find_peaks<Sum>(block, peaks);
    store_weights<Format, Sum>(block, peaks, factors, totals);
  } else {
    block.mask.floats  ? mask_scores<Sum, Storage::kFloats>(block, peaks)
    : block.mask.bools ? mask_scores<Sum, Storage::kBytes>(block, peaks)
                       : mask_scores<Sum, Storage::kAbsent>(block, peaks);
    store_weights<Format, F32>(block, peaks, factors, totals);
  }
  for (int row = 0; row < block.rows; row += kLanes) {
    const F32 steps = load<F32>(block.steps + row), before = load<F32>(softmax.peaks + row);
    const F32 peak = is_plain ? load<F32>(peaks + row) * steps : load<F32>(peaks + row);
    const F32 power = max(magnitude(peak - before) * -kLog2OfE, splat(-60.f));
    const F32 lower = power > -60.f ? exp2_in_range(Values<1>{power}).vectors[0] : F32{}, one = splat(1.f);
    const F32 kept = peak > before ? lower : one, added = (peak > before ? one : lower) + steps * 0.f;
    store(softmax.peaks + row, max(peak, before)), store(softmax.kept + row, kept), store(softmax.added + row, added);
    store(softmax.totals + row, load<F32>(softmax.totals + row) * kept + as_floats(load<Sum>(totals + row)) * added);
  }
}

template <class Sum>
void join(const void* sums, const RunningSoftmax& softmax, bool is_first, int rows, int64_t width, float* results) {
  const float* block = static_cast<const float*>(sums);
  for (int r = 0; r < rows; ++r, block += width, results += width) {
    const F32 kept = splat(softmax.kept[r]), added = splat(softmax.added[r]);
    for (int64_t first = 0; first < width; first += kWordUnit) {
      PQ_FOR_UNROLLED (int64_t i = first; i < first + kWordUnit; i += kLanes) {
        const F32 sum = as_floats(load<Sum>(block + i)) * added;
        store(results + i, is_first ? sum : load<F32>(results + i) * kept + sum);
      }
    }
  }
}

template <class Format>
constexpr AttentionKernel attention_kernel(int tile_rows, int row_unit, int block_keys,
                                           decltype(AttentionKernel::score) multiply) {
  using Sum = typename Format::Sum;
  return {tile_rows,
          row_unit,
          block_keys,
          std::is_same_v<Sum, F32>,
          pack_keys<Format>,
          pack_values<Format>,
          pack_queries<Format>,
          multiply,
          multiply,
          weigh<Format>,
          join<Sum>};
}

}  // namespace
}  // namespace pq
