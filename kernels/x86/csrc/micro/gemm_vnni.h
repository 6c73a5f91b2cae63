// uint8 rows times packed int8 panels with VNNI, which sums in 32 bits and cannot saturate.
// So the rows need no measuring and are read where they lie, and their sums stay in registers.
#pragma once

#include "simd.h"

namespace pq {
namespace {

// Vector v of a step's weights. Vectors that fill more than one panel are a panel each.
PQ_INLINE I32 weights_at(const int8_t* step, int64_t panel_bytes, int v) {
  return load<I32>(step + v * (kPerPanel == 1 ? panel_bytes : kBytes));
}

template <int Count, int Vectors>
PQ_INLINE void multiply_rows(const TileRows& rows, int first, const int8_t* step, int64_t panel_bytes,
                             const int32_t* weight_sums, Prefetch next, int32_t* tile) {
  I32 sums[Count][Vectors];
  const auto start = [&](int32_t zero_point, int v) { return I32(load<U32>(weight_sums + v * kLanes) * U32(splat(-zero_point))); };
  if (rows.zero_points) {
    PQ_UNROLL for (int i = 0; i < Count * Vectors; ++i) sums[i / Vectors][i % Vectors] = start(rows.zero_points[first + i / Vectors], i % Vectors);
  } else {
    PQ_UNROLL for (int i = 0; i < Count * Vectors; ++i) sums[i / Vectors][i % Vectors] = start(rows.zero_point, i % Vectors);
  }
  const uint8_t* const* starts = rows.starts + first;
  for (int64_t pieces = rows.pieces; pieces > 0; --pieces, starts += rows.stride) {
    const uint8_t* row[Count];
    PQ_UNROLL for (int r = 0; r < Count; ++r) row[r] = starts[r] + rows.offset + rows.piece_bytes;
    int64_t k = -rows.piece_bytes;
    do {
      __builtin_prefetch(next.data, 0, 2);
      I32 weights[Vectors];
      PQ_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = pinned(weights_at(step, panel_bytes, v));
      PQ_UNROLL for (int r = 0; r < Count; ++r) {
        const I32 activations = broadcast(row[r] + k);
        PQ_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = add_byte_products(sums[r][v], activations, weights[v]);
      }
      step += kStepBytes, next.data += next.step;
    } while ((k += 4) < 0);
  }
  PQ_UNROLL for (int r = 0; r < Count; ++r) {
    PQ_UNROLL for (int v = 0; v < Vectors; ++v) store(tile + (first + r) * kTileColumns + v * kLanes, sums[r][v]);
  }
}

void multiply(const TileRows& rows, const Panels& panels, const int32_t* weight_sums, Tile& tile) {
  const int64_t panel_bytes = panels.chunks * kChunkBytes;
  const int count = (panels.columns + kPanel - 1) / kPanel;
  // Memory keeps up best if the fetches are spread evenly over all the work on these panels.
  const int8_t* const following = panels.weights + count * panel_bytes;
  const int at_once = min(count, kPanelsInRegisters), passes = (rows.count + 5) / 6 * panels.turns;
  Prefetch next{following + count * panel_bytes * panels.turn / panels.turns, min(64, (at_once * kStepBytes + passes - 1) / passes)};
  with_constant<kPanelsInRegisters>(at_once, [&](auto width) {
    constexpr int kVectors = width * kPerPanel;
    for (int panel = 0; panel < count; panel += width) {
      in_even_runs<(kBytes == 64 && kVectors <= 2 ? 8 : 6)>(rows.count, [&](int first, auto height) {
        if (panel == 0) rows.output.fetch(first, height), rows.residual.fetch(first, height);
        multiply_rows<height, kVectors>(rows, first, panels.weights + panel * panel_bytes, panel_bytes,
                                        weight_sums + panel * kPanel, next, &tile.sums[0][panel * kPanel]);
        next.data += panels.chunks * kSteps * next.step;
      });
    }
  });
}

void multiply_streams(const uint8_t* row, const int8_t* const (&panels)[kStreams], int64_t chunks, int32_t* result) {
  I32 sums[kStreams][kPerPanel] = {};
  for (int64_t step = 0; step < chunks * kSteps; ++step) {
    const I32 activations = broadcast(row + 4 * step);
    PQ_UNROLL for (int stream = 0; stream < kStreams; ++stream) {
      const int8_t* const weights = panels[stream] + step * kStepBytes;
      __builtin_prefetch(weights + kStreamAhead);
      PQ_UNROLL for (int v = 0; v < kPerPanel; ++v) sums[stream][v] = add_byte_products(sums[stream][v], activations, load<I32>(weights + v * kBytes));
    }
  }
  __builtin_memcpy(result, sums, sizeof sums);
}

}  // namespace
}  // namespace pq
