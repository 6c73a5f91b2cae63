// uint8 rows times packed int8 panels, exactly.
//
// The byte multiply saturates at 16 bits, and widening its products to 32 bits costs as much as making
// them. So each chunk's weights come with the largest activations for which 4, 2 or 1 steps of products
// are sure to fit in 16 bits. The rows' own peak picks the cheapest way that is safe, and the 16-bit
// multiply serves where none is.
#pragma once

#include "simd.h"

namespace pq {
namespace {

constexpr int kSteps = kChunk / 4;
constexpr int kStepBytes = kChunkBytes / kSteps;

// The largest byte of each 16-byte lane, in that lane's first byte.
PQ_INLINE U8 lane_peaks(U8 bytes) {
#if PQ_BITS > 128
  typedef std::uint64_t U64 __attribute__((vector_size(kBytes)));
  bytes = max(bytes, U8(PQ_OP(unpackhi_epi64)(Register(bytes), Register(bytes))));
  PQ_UNROLL for (int shift = 32; shift >= 8; shift /= 2) bytes = max(bytes, U8(U64(bytes) >> shift));
#else
  for (int i = 1; i < kChunk; ++i) bytes[0] = max<uint8_t>(bytes[0], bytes[i]);
#endif
  return bytes;
}

void find_peaks(Rows rows, int64_t chunks, uint8_t* peaks) {
  constexpr int kAtOnce = kBytes / kChunk;
  int64_t chunk = 0;
  for (; chunk + kAtOnce <= chunks; chunk += kAtOnce) {
    U8 peak{};
    const uint8_t* row = rows.data + chunk * kChunk;
    for (int r = 0; r < rows.count; ++r, row += rows.stride) peak = max(peak, load<U8>(row));
    peak = lane_peaks(peak);
    PQ_UNROLL for (int i = 0; i < kAtOnce; ++i) peaks[chunk + i] = peak[i * kChunk];
  }
  for (; chunk < chunks; ++chunk) {
    Bytes16 peak{};
    for (int r = 0; r < rows.count; ++r) peak = max(peak, load<Bytes16>(rows.data + r * rows.stride + chunk * kChunk));
    U8 widened{};
    store(&widened, peak);
    peaks[chunk] = lane_peaks(widened)[0];
  }
}

// One chunk of weights for Vectors vectors of output channels, held in registers while the rows pass.
template <int Vectors>
struct ChunkProduct {
  I32 weights[kSteps][Vectors];

  PQ_INLINE ChunkProduct(const int8_t* chunk, int64_t vector_stride) {
    asm volatile("" : "+r"(chunk));  // each way of summing loads for itself; sharing the loads makes GCC spill them
    PQ_UNROLL for (int step = 0; step < kSteps; ++step) {
      PQ_UNROLL for (int v = 0; v < Vectors; ++v) {
        weights[step][v] = load<I32>(chunk + step * kStepBytes + v * vector_stride);
        pin(weights[step][v]);
      }
    }
  }

  // Adds `product(row, sums)` to every row of the tile.
  template <class Product>
  static PQ_INLINE void for_each_row(Rows rows, int32_t* tile, Product product) {
    const uint8_t* row = rows.data;
    const int32_t* const end = tile + rows.count * kTileColumns;
    do {
      I32 sums[Vectors];
      PQ_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] = load<I32>(tile + v * kLanes);
      product(row, sums);
      PQ_UNROLL for (int v = 0; v < Vectors; ++v) store(tile + v * kLanes, sums[v]);
      row += rows.stride;
    } while ((tile += kTileColumns) != end);
  }

  // Sums Steps steps of byte products in 16 bits before it widens them.
  template <int Steps>
  PQ_INLINE void with_bytes(Rows rows, int32_t* tile) const {
    I16 ones = I16{} + 1;
    pin(ones);
    for_each_row(rows, tile, [&](const uint8_t* row, I32* sums) {
      PQ_UNROLL for (int first = 0; first < kSteps; first += Steps) {
        I16 narrow[Vectors] = {};
        PQ_UNROLL for (int step = first; step < first + Steps; ++step) {
          const I32 activations = broadcast(row + 4 * step);
          PQ_UNROLL for (int v = 0; v < Vectors; ++v) pin(narrow[v] += multiply_bytes(activations, weights[step][v]));
        }
        PQ_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] = add(sums[v], multiply_words(narrow[v], ones));
      }
    });
  }

  // Takes the even or the odd input channels, as 16-bit words.
  template <bool Odd>
  PQ_INLINE void with_words(Rows rows, int32_t* tile) {
    PQ_UNROLL for (auto& step : weights) {
      PQ_UNROLL for (I32& weight : step) weight = I32(I16(U16(weight) << (Odd ? 0 : 8)) >> 8);
    }
    for_each_row(rows, tile, [&](const uint8_t* row, I32* sums) {
      PQ_UNROLL for (int step = 0; step < kSteps; ++step) {
        const U16 bytes = U16(broadcast(row + 4 * step));
        const I16 activations = I16(Odd ? bytes >> 8 : bytes & 255);
        PQ_UNROLL for (int v = 0; v < Vectors; ++v) {
          pin(sums[v] = add(sums[v], multiply_words(activations, I16(weights[step][v]))));
        }
      }
    });
  }
};

#if defined(PQ_VNNI)

// VNNI sums in 32 bits and cannot saturate, so the sums of Count rows simply stay in registers.
template <int Vectors, int Count = kBytes == 64 ? 8 : 6>
void multiply_vectors(Rows rows, const uint8_t*, const int8_t* weights, const Limits*, int64_t chunks, Prefetch next,
                      int32_t* tile) {
  const int64_t vector_stride = Vectors > kPerPanel ? chunks * kChunkBytes : kBytes;
  for (; rows.count >= Count; rows.count -= Count, rows.data += Count * rows.stride, tile += Count * kTileColumns) {
    I32 sums[Count][Vectors];
    PQ_UNROLL for (int r = 0; r < Count; ++r) {
      PQ_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = load<I32>(tile + r * kTileColumns + v * kLanes);
    }
    for (int64_t step = 0; step < chunks * kSteps; ++step) {
      __builtin_prefetch(next.data + step / kSteps * next.step, 0, 2);
      I32 columns[Vectors];
      PQ_UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = load<I32>(weights + step * kStepBytes + v * vector_stride);
      PQ_UNROLL for (int r = 0; r < Count; ++r) {
        const I32 activations = broadcast(rows.data + r * rows.stride + 4 * step);
        PQ_UNROLL for (int v = 0; v < Vectors; ++v) pin(sums[r][v] = add_byte_products(sums[r][v], activations, columns[v]));
      }
    }
    PQ_UNROLL for (int r = 0; r < Count; ++r) {
      PQ_UNROLL for (int v = 0; v < Vectors; ++v) store(tile + r * kTileColumns + v * kLanes, sums[r][v]);
    }
  }
  if constexpr (Count > 1) {
    multiply_vectors<Vectors, (Count > 4 ? 4 : Count - 1)>(rows, nullptr, weights, nullptr, chunks, next, tile);
  }
}

#else

// Adds the product with Vectors vectors of output channels, which span one panel or two.
template <int Vectors>
void multiply_vectors(Rows rows, const uint8_t* peaks, const int8_t* weights, const Limits* limits, int64_t chunks,
                      Prefetch next, int32_t* tile) {
  constexpr bool kTwoPanels = Vectors > kPerPanel;
  const int64_t vector_stride = kTwoPanels ? chunks * kChunkBytes : kBytes;
  for (int64_t chunk = 0; chunk < chunks; ++chunk, weights += kChunkBytes, rows.data += kChunk) {
    __builtin_prefetch(next.data + chunk * next.step, 0, 2);
    const uint8_t peak = peaks[chunk];
    const auto within = [&](uint8_t Limits::*limit) {
      return peak <= limits[chunk].*limit && (!kTwoPanels || peak <= limits[chunks + chunk].*limit);
    };
    const auto product = [&]() __attribute__((always_inline)) { return ChunkProduct<Vectors>(weights, vector_stride); };
    if (__builtin_expect(within(&Limits::four_steps), true)) {
      product().template with_bytes<4>(rows, tile);
    } else if (within(&Limits::two_steps)) {
      product().template with_bytes<2>(rows, tile);
    } else if (within(&Limits::one_step)) {
      product().template with_bytes<1>(rows, tile);
    } else {
      product().template with_words<false>(rows, tile);
      product().template with_words<true>(rows, tile);
    }
  }
}

#endif

void multiply(Rows rows, const uint8_t* peaks, const int32_t* zero_points, const Panels& panels,
              const int32_t* weight_sums, Prefetch next, Tile& tile) {
  for (int column = 0; column < panels.count * kPanel; column += kPanel) {
    I32 starts[kPerPanel] = {};
    for (int r = 0, zero_point = 0; r < rows.count; ++r) {
      if (zero_points[r] != zero_point) {
        zero_point = zero_points[r];
        PQ_UNROLL for (int v = 0; v < kPerPanel; ++v) starts[v] = load<I32>(weight_sums + column + v * kLanes) * -zero_point;
      }
      PQ_UNROLL for (int v = 0; v < kPerPanel; ++v) store(&tile.sums[r][column + v * kLanes], starts[v]);
    }
  }
  for (int panel = 0; panel < panels.count;) {
    const bool pair = kPerPanel == 1 && panel + 1 < panels.count;
    const auto kernel = pair ? multiply_vectors<kPerPanel == 1 ? 2 : kPerPanel> : multiply_vectors<kPerPanel>;
    const int64_t first_chunk = panel * panels.chunks;
    const int taken = pair ? 2 : 1;
    kernel(rows, peaks, panels.weights + first_chunk * kChunkBytes, panels.limits + first_chunk, panels.chunks,
           {next.data + first_chunk * next.step, next.step * taken}, &tile.sums[0][panel * kPanel]);
    panel += taken;
  }
}

int64_t multiply_registers(int64_t rounds) {
  constexpr int kSums = 10;
  I32 sums[kSums] = {}, a = splat(int32_t(rounds));
  for (int64_t round = 0; round < rounds; ++round) {
    PQ_UNROLL for (I32& sum : sums) {
      asm volatile("" : "+" PQ_VECTOR_OPERAND(a));  // or the compiler would multiply once
      pin(sum = add_byte_products(sum, a, a));
    }
  }
  PQ_UNROLL for (I32& sum : sums) asm volatile("" : "+" PQ_VECTOR_OPERAND(sum));
  return rounds * kSums * kBytes;
}

}  // namespace
}  // namespace pq
