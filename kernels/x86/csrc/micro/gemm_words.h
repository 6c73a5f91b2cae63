// int16 rows times packed int8 panels, without VNNI. One multiply of words then costs less than two of bytes.
#pragma once

#include "dense.h"

namespace pq {
namespace {

constexpr int kWordColumns = kPanelsInRegisters * kPanel;
// So many chunks of weights stay in the L1 cache as words, and their products sum within 32 bits.
constexpr int64_t kMostSlabChunks = kPanelsInRegisters == 1 ? 31 : 10;

// Writes [pair of inputs][16 outputs].
PQ_INLINE void widen_weights(const int8_t* weights, int64_t chunks, int32_t* pairs) {
  for (int64_t step = 0; step < chunks * kSteps; ++step, weights += kStepBytes, pairs += 2 * kPanel) {
    PQ_FOR_UNROLLED (int v = 0; v < kPerPanel; ++v) {
      const U16 bytes = load<U16>(weights + v * kBytes);
      const U32 even = U32(I16(bytes << 8) >> 8), odd = U32(I16(bytes) >> 8);
      store(pairs + v * kLanes, (even & 0xffff) | odd << 16);
      store(pairs + kPanel + v * kLanes, even >> 16 | (odd & 0xffff0000));
    }
  }
}

// A whole sum may need more than 32 bits, so the upper and the lower halves of the slabs' sums are added apart.
void multiply_word_rows(Dwords rows, int count, const Panels& panels, const int32_t* weight_sums, int32_t zero_point,
                        Tile& tile) {
  alignas(64) int32_t pairs[kPanelsInRegisters][kMostSlabChunks * kChunk / 2 * kPanel];
  alignas(64) int32_t sums[kTileRows][kWordColumns], uppers[kTileRows][kWordColumns], starts[2][kWordColumns];
  const int64_t slabs = (panels.chunks + kMostSlabChunks - 1) / kMostSlabChunks;
  for (int column = 0; column < panels.columns; column += kWordColumns) {
    const int width = min(kPanelsInRegisters, (panels.columns - column + kPanel - 1) / kPanel);
    for (int c = 0; c < width * kPanel; ++c) {
      const int64_t start = -int64_t(zero_point) * weight_sums[column + c];
      starts[0][c] = start >> 16, starts[1][c] = start & 0xffff;
    }
    for (int64_t slab = 0; slab < slabs; ++slab) {
      const int64_t first = panels.chunks * slab / slabs, chunks = panels.chunks * (slab + 1) / slabs - first;
      const int8_t* const weights = panels.weights + (column / kPanel * panels.chunks + first) * kChunkBytes;
      for (int p = 0; p < width; ++p) widen_weights(weights + p * panels.chunks * kChunkBytes, chunks, pairs[p]);
      const Prefetch next{weights + chunks * kChunkBytes, (2 * kPanel * 6 + count - 1) / count};
      multiply_dwords<I32>({static_cast<const int32_t*>(rows.data) + first * kChunk / 2, rows.stride},
                           {pairs, kPanel, sizeof pairs[0] / 4}, {count, chunks * kChunk / 2, width * kPanel}, next,
                           sums, kWordColumns);
      for (int r = 0; r < count; ++r) {
        const int32_t* const upper = slab ? uppers[r] : starts[0];
        const int32_t* const lower = slab ? tile.sums[r] + column : starts[1];
        for (int c = 0; c < width * kPanel; c += kLanes) {
          const I32 sum = load<I32>(sums[r] + c), low = load<I32>(lower + c) + (sum & 0xffff);
          const I32 high = load<I32>(upper + c) + (sum >> 16);
          if (slab + 1 < slabs)
            store(uppers[r] + c, high), store(tile.sums[r] + column + c, low);
          else
            store(tile.floats[r] + column + c, to_float(high) * 65536 + to_float(low));
        }
      }
    }
  }
}

}  // namespace
}  // namespace pq
