// Reads rows of floats or of bytes, a panel of columns at a time.
#pragma once

#include "simd.h"

namespace pq {
namespace {

enum class Storage { kAbsent, kBytes, kFloats };

PQ_INLINE Storage storage_of(const Matrix& matrix) {
  return !matrix.data ? Storage::kAbsent : matrix.quantized ? Storage::kBytes : Storage::kFloats;
}

struct PanelValues {
  F32 vectors[kPerPanel];
};

// Reads a matrix's values as floats. Only a row's last panel has fewer than kPanel columns.
template <Storage kStorage>
struct Reader {
  const void* data;
  I32 zero_point;
  F32 scale;

  explicit Reader(const Matrix& m) : data(m.data), zero_point(splat(m.zero_point)), scale(splat(m.scale)) {}

  PQ_INLINE PanelValues read(int64_t index, int columns) const {
    constexpr int kSize = kStorage == Storage::kBytes ? 1 : 4;
    const uint8_t* source = static_cast<const uint8_t*>(data) + index * kSize;
    std::conditional_t<kSize == 1, Bytes16, PanelValues> whole;
    const bool masks = kBytes == 64 && !__builtin_constant_p(columns);  // which costs less than a branch
    if (masks || columns < kPanel) whole = load_first<decltype(whole)>(source, columns * kSize), source = reinterpret_cast<uint8_t*>(&whole);
    PanelValues values;
    PQ_UNROLL for (int v = 0; v < kPerPanel; ++v) {
      values.vectors[v] = kStorage == Storage::kBytes ? to_float(load_as_ints(source + v * kLanes) - zero_point) * scale
                                                      : load<F32>(source + v * kBytes);
    }
    return values;
  }
};

// Calls `body(index, columns)` for each panel of a row. For whole panels `columns` is a constant.
template <class Body>
PQ_INLINE void along_row(int64_t size, Body body) {
  int64_t index = 0;
  if (__builtin_constant_p(size)) {
    PQ_UNROLL for (; index + kPanel <= size; index += kPanel) body(index, kPanel);
  }
  for (; index + kPanel <= size; index += kPanel) body(index, kPanel);
  if (index < size) body(index, int(size - index));
}

PQ_INLINE PanelValues read_floats(const float* row, int64_t index, int columns) {
  return Reader<Storage::kFloats>(Matrix{const_cast<float*>(row)}).read(index, columns);
}

PQ_INLINE int64_t row_start(const Region& region, int64_t stride, int r) {
  return (region.row + (region.row_offsets ? region.row_offsets[r] : r)) * stride + region.column;
}

}  // namespace
}  // namespace pq
