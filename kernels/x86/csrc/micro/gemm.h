// uint8 rows times packed int8 panels, exactly.
//
// The byte multiply saturates at 16 bits, and widening its products to 32 bits costs as much as making
// them. So each chunk of weights comes with limits on the activations for which products are sure to fit in
// 16 bits, and each chunk of rows with its own size (see rows.h). Together they pick the cheapest safe way.
#pragma once

#include "simd.h"

namespace pq {
namespace {

constexpr int kSteps = kChunk / 4;
constexpr int kStepBytes = kChunkBytes / kSteps;

// Adjacent vectors of output channels, which span one panel or two.
template <int Vectors>
struct Columns {
  static constexpr bool kTwoPanels = Vectors > kPerPanel;
  const int8_t* weights;
  const Limits* limits;
  int64_t chunks;

  PQ_INLINE I32 step(int64_t index, int v) const {
    return load<I32>(weights + index * kStepBytes + v * (kTwoPanels ? chunks * kChunkBytes : kBytes));
  }
  PQ_INLINE bool allow(uint8_t size, uint8_t Limits::*limit) const {
    return size <= limits[0].*limit && (!kTwoPanels || size <= limits[chunks].*limit);
  }
  PQ_INLINE void advance() { weights += kChunkBytes, ++limits; }
};

#if defined(PQ_VNNI)

// VNNI sums in 32 bits and cannot saturate, so the sums of Count rows simply stay in registers.
template <int Vectors, int Count = kBytes == 64 ? 8 : 6>
void multiply_rows(const PackedRows& rows, Columns<Vectors> columns, Prefetch next, int32_t* tile, I32*, int first = 0) {
  for (; first + Count <= rows.count; first += Count) {
    I32 sums[Count][Vectors] = {};
    for (int64_t chunk = 0; chunk < columns.chunks; ++chunk) {
      __builtin_prefetch(next.data + chunk * next.step, 0, 2);
      const uint8_t* const bytes = rows.chunks[chunk].bytes[first];
      PQ_UNROLL for (int step = 0; step < kSteps; ++step) {
        I32 weights[Vectors];
        PQ_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = columns.step(chunk * kSteps + step, v);
        PQ_UNROLL for (int r = 0; r < Count; ++r) {
          const I32 activations = broadcast(bytes + r * kChunk + 4 * step);
          PQ_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = pinned(add_byte_products(sums[r][v], activations, weights[v]));
        }
      }
    }
    PQ_UNROLL for (int r = 0; r < Count; ++r) {
      PQ_UNROLL for (int v = 0; v < Vectors; ++v) store(tile + (first + r) * kTileColumns + v * kLanes, sums[r][v]);
    }
  }
  if constexpr (Count > 1) multiply_rows<Vectors, (Count > 4 ? 4 : Count - 1)>(rows, columns, next, tile, nullptr, first);
}

#else

// Writes `before` plus `factor` times one chunk's product to the tile, and sums Steps steps in 16 bits before it widens them. The
// weights, changed by `change`, stay in registers while the rows pass.
//
// Centered rows are the signed operand, so their weights get 128 added, which the row's start takes out again.
// Sums wrap, so only the final one has to fit.
template <int Steps, bool Centered, int Vectors, class Change>
PQ_INLINE void add_chunk(const RowChunk& rows, int count, Columns<Vectors> columns, Change change, int16_t factor,
                         const int32_t* before, int32_t* tile) {
  asm volatile("" : "+r"(columns.weights));  // each way of summing loads for itself; sharing the loads makes GCC spill them
  I32 weights[kSteps][Vectors];
  PQ_UNROLL for (int step = 0; step < kSteps; ++step) {
    PQ_UNROLL for (int v = 0; v < Vectors; ++v) weights[step][v] = pinned(I32(change(U8(columns.step(step, v)))));
  }
  const I16 factors = pinned(I16{} + factor);
  const uint8_t* row = rows.bytes[0];
  const int16_t* start = rows.starts[0];
  const auto add_row = [&]() __attribute__((always_inline)) {
    I32 sums[Vectors];
    PQ_UNROLL for (int first = 0; first < kSteps; first += Steps) {
      U16 narrow[Vectors] = {};
      PQ_UNROLL for (int step = first; step < first + Steps; ++step) {
        const I32 values = broadcast(row + 4 * step);
        PQ_UNROLL for (int v = 0; v < Vectors; ++v) {
          if (Centered && Steps == kSteps && step == 0) narrow[v] = U16(broadcast(start));
          narrow[v] = pinned(narrow[v] + U16(Centered ? multiply_bytes(weights[step][v], values) : multiply_bytes(values, weights[step][v])));
        }
      }
      PQ_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[v] = pinned(add(first ? sums[v] : load<I32>(before + v * kLanes), multiply_words(I16(narrow[v]), factors)));
      }
    }
    const I32 late_start = Centered && Steps < kSteps ? multiply_words(I16(broadcast(start)), factors) : I32{};
    PQ_UNROLL for (int v = 0; v < Vectors; ++v) store(tile + v * kLanes, add(sums[v], late_start));
    row += kChunk, start += 2, before += kTileColumns, tile += kTileColumns;
  };
  const int32_t *const end_of_fours = tile + (count & -4) * kTileColumns, *const end = tile + count * kTileColumns;
  while (tile != end_of_fours) add_row(), add_row(), add_row(), add_row();
  while (tile != end) add_row();
}

// The limits assume the chunk's peak in every column. This tries each column's own.
template <int Vectors>
PQ_INLINE bool pairs_fit(const RowChunk& rows, Columns<Vectors> columns) {
  U16 reach{};
  PQ_UNROLL for (int step = 0; step < kSteps; ++step) {
    const I32 peaks = broadcast(rows.column_peaks + 4 * step);
    PQ_UNROLL for (int v = 0; v < Vectors; ++v) reach = max(reach, magnitude(multiply_bytes(peaks, columns.step(step, v))));
  }
  return kSaturates && largest(reach) < INT16_MAX;
}

// In a centered tile, `uncentered` gets the sums of the weights that met chunks with their zero point still in.
template <int Vectors>
void multiply_rows(const PackedRows& rows, Columns<Vectors> columns, Prefetch next, int32_t* tile, I32* uncentered) {
  const auto same = [](U8 weights) { return weights; };
  const auto made_unsigned = [](U8 weights) { return weights ^ 128; };
  const int count = rows.count;
  static constexpr Tile kZeros{};
  const int32_t* before = kZeros.sums[0];
  for (const RowChunk *chunk = rows.chunks, *end = chunk + columns.chunks; chunk != end; ++chunk, columns.advance(), before = tile) {
    __builtin_prefetch(next.data, 0, 2);
    next.data += next.step;
    if (uncentered && chunk->centered) {
      columns.allow(chunk->length, &Limits::length) ? add_chunk<4, true>(*chunk, count, columns, made_unsigned, 1, before, tile)
                                                    : add_chunk<1, true>(*chunk, count, columns, made_unsigned, 1, before, tile);
      continue;
    }
    PQ_UNROLL for (int v = 0; v < Vectors; ++v) {
      if (!uncentered) break;
      I16 sums{};
      PQ_UNROLL for (int step = 0; step < kSteps; ++step) sums += multiply_bytes(I32(U8{} + 1), columns.step(step, v));
      uncentered[v] += multiply_words(sums, I16{} + 1);
    }
    if (__builtin_expect(columns.allow(chunk->peak, &Limits::four_steps), true)) {
      add_chunk<4, false>(*chunk, count, columns, same, 1, before, tile);
    } else if (columns.allow(chunk->peak, &Limits::two_steps)) {
      add_chunk<2, false>(*chunk, count, columns, same, 1, before, tile);
    } else if (columns.allow(chunk->peak, &Limits::one_step) || pairs_fit(*chunk, columns)) {
      add_chunk<1, false>(*chunk, count, columns, same, 1, before, tile);
    } else {
      // A weight's upper five bits, and its lower three, each fit whatever the activations are.
      add_chunk<4, false>(*chunk, count, columns, [](U8 weights) { return ((weights ^ 128) >> 3) - 16; }, 8, before, tile);
      add_chunk<4, false>(*chunk, count, columns, [](U8 weights) { return weights & 7; }, 1, tile, tile);
    }
  }
}

#endif

template <int Vectors>
void multiply_columns(const PackedRows& rows, Columns<Vectors> columns, const int32_t* weight_sums, Prefetch next, int32_t* tile) {
  I32 uncentered[Vectors] = {};
  multiply_rows(rows, columns, next, tile, rows.centered ? uncentered : nullptr);
  if (!rows.zero_points || rows.centered == columns.chunks) return;
  U32 sums[Vectors];
  PQ_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] = rows.centered ? U32(uncentered[v]) : load<U32>(weight_sums + v * kLanes);
  for (const int32_t *zero_point = rows.zero_points, *end = zero_point + rows.count; zero_point != end; ++zero_point, tile += kTileColumns) {
    const U32 factor = U32(broadcast(zero_point));
    PQ_UNROLL for (int v = 0; v < Vectors; ++v) store(tile + v * kLanes, load<U32>(tile + v * kLanes) - sums[v] * factor);
  }
}

void multiply(const PackedRows& rows, const Panels& panels, const int32_t* weight_sums, Prefetch next, Tile& tile) {
  const auto take = [&]<int Vectors>(int panel, Columns<Vectors> columns) {
    const int64_t first = panel * panels.chunks;
    columns = {panels.weights + first * kChunkBytes, panels.limits + first, panels.chunks};
    multiply_columns(rows, columns, weight_sums + panel * kPanel, {next.data + first * next.step, next.step * Vectors / kPerPanel},
                     &tile.sums[0][panel * kPanel]);
  };
  int panel = 0;
  if constexpr (kPerPanel == 1) {
    for (; panel + 2 <= panels.count; panel += 2) take(panel, Columns<2>{});
  }
  for (; panel < panels.count; ++panel) take(panel, Columns<kPerPanel>{});
}

// Each half of an activation fits a chunk's sum in 16 bits whatever the weights are, so this needs no limits.
void multiply_streams(const uint8_t* row, const int8_t* const (&panels)[kStreams], int64_t chunks, int32_t* sums) {
  for (int i = 0; i < kStreams * kPanel; i += kLanes) store(sums + i, I32{});
  for (int64_t chunk = 0; chunk < chunks; ++chunk, row += kChunk) {
    I32 high[kSteps], low[kSteps];
    PQ_UNROLL for (int step = 0; step < kSteps; ++step) {
      const U32 bytes = U32(broadcast(row + 4 * step));
      high[step] = I32(bytes >> 4 & 0x0f0f0f0f), low[step] = I32(bytes & 0x0f0f0f0f);
    }
    for (int stream = 0; stream < kStreams; ++stream) {
      const int8_t* const weights = panels[stream] + chunk * kChunkBytes;
      PQ_UNROLL for (int step = 0; step < kSteps; ++step) __builtin_prefetch(weights + step * kStepBytes + kStreamAhead);
      PQ_UNROLL for (int v = 0; v < kPerPanel; ++v) {
        I16 highs{}, lows{};
        PQ_UNROLL for (int step = 0; step < kSteps; ++step) {
          const I32 w = load<I32>(weights + step * kStepBytes + v * kBytes);
          highs += multiply_bytes(high[step], w), lows += multiply_bytes(low[step], w);
        }
        int32_t* const sum = sums + stream * kPanel + v * kLanes;
        store(sum, add(load<I32>(sum), multiply_words(highs, I16{} + 16) + multiply_words(lows, I16{} + 1)));
      }
    }
  }
}

int64_t multiply_registers(int64_t rounds) {
  constexpr int kSums = 10;
  I32 sums[kSums] = {}, a = splat(int32_t(rounds));
  for (int64_t round = 0; round < rounds; ++round) {
    PQ_UNROLL for (I32& sum : sums) {
      asm volatile("" : "+" PQ_VECTOR_OPERAND(a));  // or the compiler would multiply once
      sum = pinned(add_byte_products(sum, a, a));
    }
  }
  PQ_UNROLL for (I32& sum : sums) asm volatile("" : "+" PQ_VECTOR_OPERAND(sum));
  return rounds * kSums * kBytes;
}

}  // namespace
}  // namespace pq
