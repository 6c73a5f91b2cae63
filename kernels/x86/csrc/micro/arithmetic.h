// Arithmetic on runs of floats, rounded as torch rounds it, and their sums and pooling.
#pragma once

#include "activations.h"
#include "reductions.h"

namespace pq {
namespace {

template <class Function, class... Floats>
PQ_INLINE void map_floats(int64_t size, float* output, Function function, const Floats*... inputs) {
  int64_t i = 0;
  for (; i + kWideColumns <= size; i += kWideColumns)
    store_floats(output + i, each(function, read_floats<kWide>(inputs, i, kWideColumns)...));
  for (; i + kLanes <= size; i += kLanes) store(output + i, function(load<F32>(inputs + i)...));
  if (const int bytes = (size - i) * sizeof(float))
    store_first(output + i, function(load_first<F32>(inputs + i, bytes)...), bytes);
}

PQ_INLINE F32 larger(F32 x, F32 y) { return y == y ? max(y, x) : y; }  // NaN if either is

void arithmetic(Arithmetic operation, const float* a, const float* b, const float* c, int64_t size, float* output) {
  switch (operation) {
    case Arithmetic::kAdd:
      return map_floats(size, output, [](F32 x, F32 y) { return x + y; }, a, b);
    case Arithmetic::kSubtract:
      return map_floats(size, output, [](F32 x, F32 y) { return x - y; }, a, b);
    case Arithmetic::kMultiply:
      return map_floats(size, output, [](F32 x, F32 y) { return x * y; }, a, b);
    case Arithmetic::kDivide:
      return map_floats(size, output, [](F32 x, F32 y) { return x / y; }, a, b);
    case Arithmetic::kMaximum:
      return map_floats(size, output, [](F32 x, F32 y) { return larger(x, y); }, a, b);
    case Arithmetic::kMinimum:
      return map_floats(size, output, [](F32 x, F32 y) { return y == y ? min(y, x) : y; }, a, b);
    case Arithmetic::kAbsolute:
      return map_floats(size, output, [](F32 x) { return magnitude(x); }, a);
    case Arithmetic::kRoot:
      return map_floats(size, output, [](F32 x) { return square_root(x); }, a);
    case Arithmetic::kWhere:
      return map_floats(size, output, [](F32 mask, F32 x, F32 y) { return I32(mask) != 0 ? x : y; }, a, b, c);
  }
}

template <class Term>
PQ_INLINE void sum_terms(const float* input, int64_t rows, int64_t columns, Term term, float* sums) {
  if (columns == 1) {
    Values<kWide> totals{};
    int64_t i = 0;
    for (; i + kWideColumns <= rows; i += kWideColumns)
      totals =
          each([&](F32 total, F32 x) { return total + term(x); }, totals, read_floats<kWide>(input, i, kWideColumns));
    for (; i < rows; i += kLanes)
      totals.vectors[0] += term(load_first<F32>(input + i, 4 * min<int64_t>(kLanes, rows - i)));
    float four[4];
    reduce_four(totals.vectors, kSum, four);
    *sums = (four[0] + four[1]) + (four[2] + four[3]);
    return;
  }
  along_wide_row(columns, [&]<int N>(Constant<N>, int64_t column, int count) PQ_INLINED {
    Values<N> totals{};
    for (int64_t r = 0; r < rows; ++r) {
      totals = each([&](F32 total, F32 x) { return total + term(x); }, totals,
                    read_floats<N>(input, r * columns + column, count));
    }
    store_floats(sums + column, totals);
  });
}

void sum_columns(const float* input, int64_t rows, int64_t columns, bool squares, float* sums) {
  if (squares) return sum_terms(input, rows, columns, [](F32 x) { return x * x; }, sums);
  sum_terms(input, rows, columns, [](F32 x) { return x; }, sums);
}

template <class Combine>
PQ_INLINE void combine_taps(const uint8_t* const* taps, int64_t count, int64_t channels, float start, Combine combine,
                            float* output) {
  along_wide_row(channels, [&]<int N>(Constant<N>, int64_t c, int columns) PQ_INLINED {
    Values<N> result = each([&](F32) { return splat(start); }, Values<N>{});
    for (int64_t t = 0; t < count; ++t)
      result = each(combine, result, read_floats<N>(reinterpret_cast<const float*>(taps[t]), c, columns));
    __builtin_memcpy(output + c, &result, columns * sizeof(float));
  });
}

void pool_floats(const uint8_t* const* taps, int64_t count, int64_t channels, bool sums, float* output) {
  if (sums) return combine_taps(taps, count, channels, 0, [](F32 x, F32 y) { return x + y; }, output);
  combine_taps(taps, count, channels, -__builtin_inff(), [](F32 x, F32 y) { return larger(x, y); }, output);
}

}  // namespace
}  // namespace pq
