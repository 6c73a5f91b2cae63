// Packs a tile's rows for gemm.h, and measures how large each chunk of them is.
#pragma once

#include "simd.h"

namespace pq {
namespace {

void pack_rows(Rows rows, int64_t chunks, RowChunk* packed) {
  for (const RowChunk* end = packed + chunks; packed != end; ++packed, rows.data += kChunk) {
    Bytes16 peaks{};
    const uint8_t* row = rows.data;
    _Pragma("GCC unroll 4") for (int r = 0; r < rows.count; ++r, row += rows.stride) {
      const Bytes16 bytes = load<Bytes16>(row);
      peaks = max(peaks, bytes);
      store(packed->bytes[r], bytes);
    }
    store(packed->column_peaks, peaks);
    packed->peak = largest(peaks);
  }
}

// The sum of each 128-bit lane's four pairs of words, in its first pair.
PQ_INLINE U16 sum_steps(U16 words) {
  words += U16(high_halves(U64(words)));
  return words + U16(U64(words) >> 32);
}

// Bytes that scatter around a high zero point are all large, though what they stand for is small. A chunk is centered
// if its values, and the sums of adjacent ones, fit in int8: no unsigned weights can then saturate a pair.
int64_t center_rows(const int32_t* zero_points, int count, int64_t chunks, RowChunk* packed) {
  constexpr int kRowsAtOnce = kBytes / kChunk, kWords = kChunk / 2;
  const int vectors = (count + kRowsAtOnce - 1) / kRowsAtOnce;
  I16 centers[kTileRows / kRowsAtOnce];
  U16 first_pairs{};
  for (int r = 0; r < vectors * kRowsAtOnce; ++r) {
    for (int i = 0; i < kWords; ++i) centers[r / kRowsAtOnce][r % kRowsAtOnce * kWords + i] = zero_points[min(r, count - 1)];
  }
  for (int i = 0; i < kBytes / 2; ++i) first_pairs[i] = i % kWords < 2 ? 0xffff : 0;

  int64_t centered = 0;
  for (const RowChunk* end = packed + chunks; packed != end; ++packed) {
    for (int r = count; r < vectors * kRowsAtOnce; ++r) store(packed->bytes[r], load<Bytes16>(packed->bytes[count - 1]));
    U16 reach{}, quarter_squares{};
    for (int v = 0; v < vectors; ++v) {
      const U16 bytes = load<U16>(packed->bytes[v * kRowsAtOnce]);
      const I16 even = I16(bytes & 255) - centers[v], odd = I16(bytes >> 8) - centers[v];
      const U16 sums = sum_steps(U16(even + odd)) & first_pairs, starts = -sums << 7;
      reach = max(max(reach, max(magnitude(even), magnitude(odd))), max(magnitude(even + odd), magnitude(I16(sums)) >> 1));
      quarter_squares = max(quarter_squares, sum_steps((U16(even) * U16(even) + U16(odd) * U16(odd) + 3) >> 2));
      PQ_UNROLL for (int r = 0; r < kRowsAtOnce; ++r) store(packed->starts[v * kRowsAtOnce + r], I32(starts)[4 * r]);
    }
    const int length = 1 + int(2 * __builtin_sqrtf(largest(quarter_squares & first_pairs)));
    packed->centered = largest(reach) <= INT8_MAX && length <= UINT8_MAX;
    if (!packed->centered) continue;
    ++centered, packed->length = length;
    for (int v = 0; v < vectors; ++v) {
      uint8_t* const bytes = packed->bytes[v * kRowsAtOnce];
      store(bytes, load<U8>(bytes) - U8(U16(centers[v]) * 257));
    }
  }
  return centered;
}

}  // namespace
}  // namespace pq
