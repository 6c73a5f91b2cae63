// Packs a tile's rows for gemm.h, and measures each column of them.
#pragma once

#include "simd.h"

namespace pq {
namespace {

// Reads Count chunks of each row at once, so that a cache line is fetched only once.
template <int Count, bool kFloors>
PQ_INLINE void pack_chunks(Rows rows, RowChunk* packed) {
  Bytes16 highs[Count] = {}, lows[Count];
  PQ_FOR_UNROLLED (Bytes16& low : lows) low = Bytes16{} + UINT8_MAX;
  for (int r = 0; r < rows.count; ++r) {
    const uint8_t* const row = rows.starts[r] + rows.offset;
    PQ_FOR_UNROLLED (int i = 0; i < Count; ++i) {
      const Bytes16 bytes = load<Bytes16>(row + i * kChunk);
      highs[i] = max(highs[i], bytes), lows[i] = min(lows[i], bytes);
      store(packed[i].bytes[r], bytes);
    }
  }
  PQ_FOR_UNROLLED (int i = 0; i < Count; ++i) {
    const Bytes16 floors = kFloors ? lows[i] & uint8_t(-kFloorUnit) : Bytes16{}, peaks = highs[i] - floors;
    store(packed[i].peaks, peaks), store(packed[i].floors, floors / kFloorUnit);
    packed[i].peak = largest(peaks);
    const U8 repeated = repeat(floors);
    for (int r = 0; kFloors && r < rows.count; r += kBytes / kChunk)
      store(packed[i].bytes[r], load<U8>(packed[i].bytes[r]) - repeated);
  }
}

template <bool kFloors>
void pack_piece(Rows rows, int64_t chunks, RowChunk* packed) {
  for (; chunks >= 4; chunks -= 4, packed += 4, rows.offset += 4 * kChunk) pack_chunks<4, kFloors>(rows, packed);
  if (chunks >= 2) pack_chunks<2, kFloors>(rows, packed), packed += 2, rows.offset += 2 * kChunk;
  if (chunks % 2) pack_chunks<1, kFloors>(rows, packed);
}

void pack_rows(Rows rows, bool floors, RowChunk* packed) {
  const int64_t chunks = (rows.piece_bytes + kChunk - 1) / kChunk;
  for (int64_t piece = 0; piece < rows.pieces; ++piece, rows.starts += rows.stride, packed += chunks) {
    (floors ? pack_piece<true> : pack_piece<false>)(rows, chunks, packed);
  }
}

}  // namespace
}  // namespace pq
