// uint8 rows times packed int8 panels, exactly, without VNNI.
//
// The byte multiply saturates at 16 bits, and widening its products to 32 bits costs as much as making
// them. So each chunk of rows comes with the peaks of its columns (see rows.h), which prove how many products
// with a chunk of weights are sure to fit in 16 bits.
#pragma once

#include "gemm_words.h"
#include "rows.h"

namespace pq {
namespace {

// Adjacent vectors of output channels, which span one panel or two.
template <int Vectors>
struct Columns {
  static constexpr bool kTwoPanels = Vectors > kPerPanel;
  const int8_t* weights;
  const Limits* limits;
  int64_t chunks;
  const int8_t* next_panels;  // null if they are in the cache

  PQ_INLINE I32 step(int64_t index, int v) const {
    return load<I32>(weights + index * kStepBytes + v * (kTwoPanels ? chunks * kChunkBytes : kBytes));
  }
  PQ_INLINE bool allow(uint8_t peak, uint8_t Limits::* limit) const {
    return peak <= limits[0].*limit && (!kTwoPanels || peak <= limits[chunks].*limit);
  }
  PQ_INLINE void fetch_from_next_panels(int64_t chunk) const {
    constexpr int kFetched = (kTwoPanels ? 2 : 1) * kChunkBytes;
    PQ_FOR_UNROLLED (int i = 0; i < kFetched; i += 64) __builtin_prefetch(next_panels + chunk * kFetched + i, 0, 2);
  }
  PQ_INLINE void advance() { weights += kChunkBytes, ++limits; }
};

// Rows of sums. With a stride of zero, all are the same.
struct Sums {
  const int32_t* data;
  int64_t stride;
};

// Writes `before` plus `factor` times one chunk's product to the tile, and sums Steps steps in 16 bits before it
// widens them. The weights, changed by `change`, stay in registers while the rows pass.
template <int Steps, int Vectors, class Change>
PQ_INLINE void add_chunk(const RowChunk& rows, int count, Columns<Vectors> columns, Change change, int16_t factor,
                         Sums before, int32_t* tile) {
  asm volatile(
      ""
      : "+r"(columns.weights));  // each way of summing loads for itself; sharing the loads makes GCC spill them
  I32 weights[kSteps][Vectors];
  PQ_FOR_UNROLLED (int step = 0; step < kSteps; ++step) {
    PQ_FOR_UNROLLED (int v = 0; v < Vectors; ++v) weights[step][v] = pinned(I32(change(U8(columns.step(step, v)))));
  }
  const I16 factors = pinned(I16{} + factor);
  const uint8_t* row = rows.bytes[0];
  const auto add_row = [&]() PQ_INLINED {
    I32 sums[Vectors];
    PQ_FOR_UNROLLED (int first = 0; first < kSteps; first += Steps) {
      I16 words[Vectors] = {};
      PQ_FOR_UNROLLED (int step = first; step < first + Steps; ++step) {
        const I32 values = broadcast(row + 4 * step);
        PQ_FOR_UNROLLED (int v = 0; v < Vectors; ++v)
          words[v] = pinned(words[v] + multiply_bytes(values, weights[step][v]));
      }
      PQ_FOR_UNROLLED (int v = 0; v < Vectors; ++v) {
        sums[v] = pinned(add(first ? sums[v] : load<I32>(before.data + v * kLanes), multiply_words(words[v], factors)));
      }
    }
    PQ_FOR_UNROLLED (int v = 0; v < Vectors; ++v) store(tile + v * kLanes, sums[v]);
    row += kChunk, before.data += before.stride, tile += kTileColumns;
  };
  const int32_t *const end_of_fours = tile + (count & -4) * kTileColumns, *const end = tile + count * kTileColumns;
  while (tile != end_of_fours) add_row(), add_row(), add_row(), add_row();
  while (tile != end) add_row();
}

// Whether the products of Steps steps fit in 16 bits. The limits assume the chunk's peak in every column.
// Failing that, a sum is at its extremes when the weights of one sign meet their own columns' peaks.
template <int Steps, int Vectors>
PQ_INLINE bool steps_fit(const RowChunk& rows, Columns<Vectors> columns, uint8_t Limits::* limit) {
  if (columns.allow(rows.peak, limit)) return true;
#if PQ_BITS > 128
  asm volatile("" : "+r"(columns.weights));
  I16 highest{}, lowest{};
  PQ_FOR_UNROLLED (int first = 0; first < kSteps; first += Steps) {
    PQ_FOR_UNROLLED (int v = 0; v < Vectors; ++v) {
      I16 high, low;
      PQ_FOR_UNROLLED (int step = first; step < first + Steps; ++step) {
        const I32 peaks = broadcast(rows.peaks + 4 * step);
        const I8 weights = I8(columns.step(step, v));
        const I16 up = multiply_bytes(peaks, I32(max(weights, I8{}))),
                  down = multiply_bytes(peaks, I32(min(weights, I8{})));
        high = step == first ? up : add_saturating(high, up), low = step == first ? down : add_saturating(low, down);
      }
      highest = max(highest, high), lowest = min(lowest, low);
    }
  }
  return !any((highest == INT16_MAX) | (lowest == int16_t(INT16_MIN)));
#else
  return false;  // the portable byte multiply does not saturate
#endif
}

template <int Vectors>
void multiply_rows(const TileRows& rows, Columns<Vectors> columns, Sums before, int32_t* tile) {
  const auto same = [](U8 weights) { return weights; };
  const int count = rows.count;
  for (int64_t index = 0; index < columns.chunks; ++index, columns.advance(), before = {tile, kTileColumns}) {
    const RowChunk& chunk = rows.chunks[index];
    if (columns.next_panels) columns.fetch_from_next_panels(index);
    if (__builtin_expect(chunk.peak == 0 && index > 0, false)) continue;  // dilated windows are mostly padding
    if (__builtin_expect(steps_fit<4>(chunk, columns, &Limits::four_steps), true)) {
      add_chunk<4>(chunk, count, columns, same, 1, before, tile);
    } else if (steps_fit<2>(chunk, columns, &Limits::two_steps)) {
      add_chunk<2>(chunk, count, columns, same, 1, before, tile);
    } else if (steps_fit<1>(chunk, columns, &Limits::one_step)) {
      add_chunk<1>(chunk, count, columns, same, 1, before, tile);
    } else {
      // A weight's upper five bits, and its lower three, each fit whatever the activations are.
      add_chunk<4>(chunk, count, columns, [](U8 weights) { return ((weights ^ 128) >> 3) - 16; }, 8, before, tile);
      add_chunk<4>(chunk, count, columns, [](U8 weights) { return weights & 7; }, 1, {tile, kTileColumns}, tile);
    }
  }
}

template <int Vectors>
PQ_INLINE void add_floors(const TileRows& rows, Columns<Vectors> columns, I32 (&sums)[Vectors]) {
  for (int64_t index = 0; index < columns.chunks; ++index, columns.advance()) {
    PQ_FOR_UNROLLED (int v = 0; v < Vectors; ++v) {
      I16 words{};
      PQ_FOR_UNROLLED (int step = 0; step < kSteps; ++step) {
        words += multiply_bytes(broadcast(rows.chunks[index].floors + 4 * step), columns.step(step, v));
      }
      sums[v] = add(sums[v], multiply_words(words, I16{} + kFloorUnit));
    }
  }
}

// Each sum starts from the product of the floors, less that of the zero point.
template <int Vectors>
void multiply_columns(const TileRows& rows, Columns<Vectors> columns, const int32_t* weight_sums, int32_t* tile) {
  I32 floors[Vectors] = {};
  if (rows.has_floors) add_floors(rows, columns, floors);
  const auto start = [&](int32_t zero_point, int32_t* row) {
    PQ_FOR_UNROLLED (int v = 0; v < Vectors; ++v) {
      store(row + v * kLanes, U32(floors[v]) - load<U32>(weight_sums + v * kLanes) * U32(splat(zero_point)));
    }
  };
  alignas(kBytes) int32_t shared[Vectors * kLanes];
  start(rows.zero_point, shared);
  for (int r = 0; rows.zero_points && r < rows.count; ++r) start(rows.zero_points[r], tile + r * kTileColumns);
  multiply_rows(rows, columns, rows.zero_points ? Sums{tile, kTileColumns} : Sums{shared, 0}, tile);
}

void multiply(const TileRows& rows, const Panels& panels, const int32_t* weight_sums, Tile& tile) {
  int column = 0;
  const auto take = [&]<int Vectors>(Columns<Vectors> columns) {
    const int64_t first = column / kPanel * panels.chunks;
    const int8_t* const weights = panels.weights + first * kChunkBytes;
    const int8_t* const next = weights + (columns.kTwoPanels ? 2 : 1) * panels.chunks * kChunkBytes;
    columns = {weights, panels.limits + first, panels.chunks, panels.turn == 0 ? next : nullptr};
    multiply_columns(rows, columns, weight_sums + column, &tile.sums[0][column]);
    column += Vectors * kLanes;
  };
  constexpr int kVectors = kPerPanel < 2 ? 2 : kPerPanel;
  while (panels.columns - column > kVectors / 2 * kLanes) take(Columns<kVectors>{});
  if (column < panels.columns) take(Columns<kVectors / 2>{});
}

// Each half of an activation fits a chunk's sum in 16 bits whatever the weights are, so this needs no limits.
void multiply_streams(const uint8_t* row, const int8_t* const (&panels)[kStreams], int64_t chunks, int32_t* sums) {
  for (int i = 0; i < kStreams * kPanel; i += kLanes) store(sums + i, I32{});
  for (int64_t chunk = 0; chunk < chunks; ++chunk, row += kChunk) {
    I32 high[kSteps], low[kSteps];
    PQ_FOR_UNROLLED (int step = 0; step < kSteps; ++step) {
      const U32 bytes = U32(broadcast(row + 4 * step));
      high[step] = I32(bytes >> 4 & 0x0f0f0f0f), low[step] = I32(bytes & 0x0f0f0f0f);
    }
    for (int stream = 0; stream < kStreams; ++stream) {
      const int8_t* const weights = panels[stream] + chunk * kChunkBytes;
      PQ_FOR_UNROLLED (int step = 0; step < kSteps; ++step)
        __builtin_prefetch(weights + step * kStepBytes + kStreamAhead);
      PQ_FOR_UNROLLED (int v = 0; v < kPerPanel; ++v) {
        I16 highs{}, lows{};
        PQ_FOR_UNROLLED (int step = 0; step < kSteps; ++step) {
          const I32 w = load<I32>(weights + step * kStepBytes + v * kBytes);
          highs += multiply_bytes(high[step], w), lows += multiply_bytes(low[step], w);
        }
        int32_t* const sum = sums + stream * kPanel + v * kLanes;
        store(sum, add(load<I32>(sum), multiply_words(highs, I16{} + 16) + multiply_words(lows, I16{} + 1)));
      }
    }
  }
}

constexpr GemmKernel kGemm{
    .tile_rows = kTileRows,
    .tile_panels = kTilePanels,
    .row_unit = 4,
    .piece_unit = kChunk,
    .block_bytes = 160 << 10,
    .small_winograd_matrix = 256 * 256,
    .pack_rows = pack_rows,
    .multiply = multiply,
    .multiply_streams = multiply_streams,
    .multiply_word_rows = multiply_word_rows,
};

}  // namespace
}  // namespace pq
