// Rows of floats or of bytes, a few vectors at a time.
#pragma once

#include "simd.h"

namespace pq {
namespace {

enum class Storage { kAbsent, kBytes, kFloats };

PQ_INLINE Storage storage_of(const Matrix& matrix) {
  return !matrix.data ? Storage::kAbsent : matrix.quantized ? Storage::kBytes : Storage::kFloats;
}

template <int N>
struct Values {
  F32 vectors[N];
};
using PanelValues = Values<kPerPanel>;

// The steps of one vector wait for each other, so four vectors take theirs in turn.
constexpr int kWide = 4, kWideColumns = kWide * kLanes;

template <class Function, int N, class... Others>
PQ_INLINE Values<N> each(Function function, Values<N> first, Others... others) {
  PQ_FOR_UNROLLED (int v = 0; v < N; ++v) first.vectors[v] = function(first.vectors[v], others.vectors[v]...);
  return first;
}

// Reads a matrix's values as floats. Only a row's last panel has fewer than kPanel columns, and zeros for the rest.
template <Storage kStorage>
struct Reader {
  const void* data;
  I32 zero_point;
  F32 scale;

  explicit Reader(const Matrix& m) : data(m.data), zero_point(splat(m.zero_point)), scale(splat(m.scale)) {}

  template <int N = kPerPanel>
  PQ_INLINE Values<N> read(int64_t index, int columns) const {
    constexpr int kSize = kStorage == Storage::kBytes ? 1 : 4;
    const uint8_t* source = static_cast<const uint8_t*>(data) + index * kSize;
    std::conditional_t<kSize == 1, Bytes16, PanelValues> whole;
    const bool masks = N == 1 && !__builtin_constant_p(columns);  // which costs less than a branch
    if (masks || columns < kPanel)
      whole = load_first<decltype(whole)>(source, columns * kSize), source = reinterpret_cast<uint8_t*>(&whole);
    Values<N> values;
    PQ_FOR_UNROLLED (int v = 0; v < N; ++v) {
      values.vectors[v] = kStorage == Storage::kBytes ? to_float(load_as_ints(source + v * kLanes) - zero_point) * scale
                                                      : load<F32>(source + v * kBytes);
    }
    return values;
  }
};

template <int N>
PQ_INLINE Values<N> read_floats(const float* row, int64_t index, int columns) {
  return Reader<Storage::kFloats>(Matrix{const_cast<float*>(row)}).read<N>(index, columns);
}

template <int N>
PQ_INLINE void store_floats(float* target, Values<N> values) {
  PQ_FOR_UNROLLED (int v = 0; v < N; ++v) store(target + v * kLanes, values.vectors[v]);
}

// The codes are from 0 to 255.
template <int N>
PQ_INLINE void store_codes(uint8_t* target, const I32 (&codes)[N], int columns) {
  if constexpr (N == kWide)
    store_first(target, pack_bytes(codes), columns);
  else
    store_first(target, to_bytes(codes), columns);
}

// Calls `body(index, columns)` for each panel of a row. For whole panels `columns` is a constant.
template <class Body>
PQ_INLINE void along_row(int64_t size, Body body) {
  int64_t index = 0;
  if (__builtin_constant_p(size)) {
    PQ_FOR_UNROLLED (; index + kPanel <= size; index += kPanel) body(index, kPanel);
  }
  for (; index + kPanel <= size; index += kPanel) body(index, kPanel);
  if (index < size) body(index, int(size - index));
}

// Calls `body(vectors, index, columns)` for kWide vectors of a row at a time, and then for each panel that is left.
template <class Body>
PQ_INLINE void along_wide_row(int64_t size, Body body) {
  int64_t index = 0;
  for (; index + kWideColumns <= size; index += kWideColumns) body(Constant<kWide>(), index, kWideColumns);
  for (; index + kPanel <= size && kPerPanel > 1; index += kPanel) body(Constant<kPerPanel>(), index, kPanel);
  for (; index < size; index += kPanel) body(Constant<kPerPanel>(), index, int(min<int64_t>(kPanel, size - index)));
}

PQ_INLINE int64_t row_start(const Region& region, int64_t stride, int r) {
  return (region.row + (region.row_offsets ? region.row_offsets[r] : r)) * stride + region.column;
}

}  // namespace
}  // namespace pq
