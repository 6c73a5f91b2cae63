// Many rows of int8 activations times low-bit weights, on AMX tiles.
//
// Every group has its own scale, so its sums must leave the tiles. A band of rows times two panels keeps its totals in
// 24 vector registers. The products run a few groups ahead of those, and hand over their sums through the L1 cache.
#pragma once

#include "amx_tiles.h"
#include "grouped.h"

namespace pq {
namespace {

constexpr int kPairBlocks = 20;  // of a slab, which then takes 23 kB
constexpr int kLead = 3;         // groups, so that a sum has reached the cache when it is read

// Some blocks of two panels, as signed bytes. A piece is the part of a group that lies in the slab, or one block
// if the activations have a scale for each.
struct PairSlab {
  using Block = I8[2][kBlockSteps];
  Block codes[kPairBlocks];
  F32 scales[kPairBlocks][2];  // of each piece
  const Block* ends[kPairBlocks];
  int pieces;

  void unpack(const GroupedPanel& given, int64_t first, int blocks, int side) {
    const GroupedPanel panel = given;
    const I8 zero = I8{} + int8_t(panel.zero);
    with_codes<7>(panel, [&]<class Codes>(Codes unpacked) {
      for (int b = 0; b < blocks; ++b) {
        const uint8_t* const packed = panel.codes + (first + b) * Codes::kStoredBits * kPlaneBytes;
        I8 block[kBlockSteps];
        PQ_FOR_UNROLLED (int step = 0; step < kBlockSteps; ++step) block[step] = I8(unpacked(packed, step, 0));
        PQ_FOR_UNROLLED (int step = 0; step < kBlockSteps; ++step) codes[b][side][step] = block[step] - zero;
      }
    });
    int count = 0;
    int64_t group = first / panel.blocks_per_group, left = (group + 1) * panel.blocks_per_group - first;
    for (int end = 1; end <= blocks; ++end) {
      if (--left == 0 || end == blocks || panel.mantissa_bits == kLut4)
        ends[count] = codes + end, scales[count++][side] = per_group(panel, panel.scales, group, 0);
      if (left == 0) ++group, left = panel.blocks_per_group;
    }
    pieces = count;
  }
};

// Lines to fetch: the codes and scales of the next slab, and rows of the output and the residual.
struct FetchList {
  const char* lines[2 * (kPairBlocks * 8 + 1) + 2 * kGroupedRows * 4];
  int count = 0;

  PQ_INLINE void add(const void* first, int64_t bytes) {
    int added = count;
    for (int64_t at = 0; at < bytes; at += 64) lines[added++] = static_cast<const char*>(first) + at;
    count = added;
  }

  void add_slab(const GroupedPanel& panel, int64_t first, int64_t end) {
    const int64_t block_bytes = panel.bits * kPlaneBytes, group_bytes = kPanel * (panel.bfloat16 ? 2 : 4);
    const int64_t group = first / panel.blocks_per_group, last_group = (end - 1) / panel.blocks_per_group;
    add(panel.codes + first * block_bytes, (end - first) * block_bytes);
    add(static_cast<const char*>(panel.scales) + group * group_bytes, (last_group + 1 - group) * group_bytes);
  }

  void add_rows(const Footprint& matrix, int first, int end) {
    for (int r = first; r < end; ++r) add(matrix.first + r * matrix.stride, matrix.bytes);
  }
};

// Adds the products of all bands with a slab to their totals, which lie as in a Tile, or starts those.
template <bool ScalesBlocks>
__attribute__((noinline)) void multiply_bands(const RowBlock* rows, int bands, int64_t band_stride,
                                              const PairSlab& slab, const FetchList& list, bool starts, F32* totals) {
  I32 ring[kLead + 1][2][kBandRows];
  const int64_t pieces = slab.pieces, items = bands * pieces, at_once = list.count / items + 1;
  const PairSlab::Block *codes = slab.codes, *const *end = slab.ends, *const *const last_end = end + pieces;
  const int64_t to_next_band = band_stride - (last_end[-1] - codes);
  std::uint64_t item = 0;
  const RowBlock* summed = rows;  // the block whose sums are the next to be scaled
  // Operands are loaded a block ahead, while the vector units work.
  const auto load_operands = [&]() PQ_INLINED {
    load_tile<6>((*codes)[0], kSliceBytes), load_tile<4>(rows->bytes, kBlock), load_tile<7>((*codes)[1], kSliceBytes);
  };
  load_operands();
  // Multiplies one piece into two tiles, and stores the other two.
  const auto advance_into = [&]<int kSums>(Constant<kSums>) PQ_INLINED {
    if (item < items) {
      zero_tile<kSums>(), zero_tile<kSums + 1>();
      const PairSlab::Block* const end_of_piece = *end;
      for (;; load_operands()) {
        multiply_tiles<kSums, 4, 6, int8_t>(), multiply_tiles<kSums + 1, 4, 7, int8_t>();
        ++rows, ++codes;
        asm("" : "+r"(rows), "+r"(codes));  // or the compiler works out their last values for every piece
        if (codes == end_of_piece) break;
      }
      if (++end == last_end) end = slab.ends, codes = slab.codes, rows += to_next_band;
    }
    if (item - 1 < items) {
      auto& stored = ring[(item - 1) % (kLead + 1)];
      store_tile<2 - kSums>(stored[0], kAmxBytes), store_tile<3 - kSums>(stored[1], kAmxBytes);
    }
    if (item + 1 < items) load_operands();
  };
  const auto advance = [&]()
                           PQ_INLINED { item % 2 ? advance_into(Constant<2>()) : advance_into(Constant<0>()), ++item; };
  while (item < kLead) advance();
  for (int64_t fetched = 0; bands > 0;
       --bands, totals += kBandRows * kRowVectors, summed += ScalesBlocks * to_next_band) {
    F32 sums[2 * kBandRows];
    PQ_FOR_UNROLLED (int i = 0; i < 2 * kBandRows; ++i) sums[i] = starts ? F32{} : totals[i / 2 * kRowVectors + i % 2];
    for (const auto *scales = slab.scales, *const last = scales + pieces; scales != last;
         ++scales, summed += ScalesBlocks) {
      advance();
      for (const int64_t until = min<int64_t>(fetched + at_once, list.count); fetched < until; ++fetched)
        __builtin_prefetch(list.lines[fetched], 0, 2);
      const auto* const stored = afresh(ring[item % (kLead + 1)]);  // the oldest
      PQ_FOR_UNROLLED (int i = 0; i < 2 * kBandRows; ++i) {
        const F32 product = to_float(stored[i % 2][i / 2]) * (*scales)[i % 2];
        sums[i] += ScalesBlocks ? product * summed->scales[i / 2] : product;
      }
    }
    PQ_FOR_UNROLLED (int i = 0; i < 2 * kBandRows; ++i) totals[i / 2 * kRowVectors + i % 2] = sums[i];
  }
}

void multiply_grouped_on_tiles(const GroupedRows& rows, const GroupedPanel* panels, int count, int following,
                               float* sums) {
  const int64_t depth = panels->blocks, slabs = (depth + kPairBlocks - 1) / kPairBlocks,
                turns = (count + 1) / 2 * slabs;
  const auto first_block = [&](int64_t slab) { return depth * slab / slabs; };
  const int bands = (rows.count + kBandRows - 1) / kBandRows;
  F32* const totals = reinterpret_cast<F32*>(sums);
  const ConfiguredTiles configured(kBandRows, kBlock);
  for (int64_t turn = 0; turn < turns; ++turn) {
    const int panel = turn / slabs * 2, next = (turn + 1) / slabs * 2;
    const int64_t index = turn % slabs, next_index = (turn + 1) % slabs, first = first_block(index);
    PairSlab slab;
    FetchList list;
    for (int side = 0; side < 2; ++side) {
      slab.unpack(panels[min(panel + side, count - 1)], first, first_block(index + 1) - first, side);
      if (next + side < count + following)
        list.add_slab(panels[next + side], first_block(next_index), first_block(next_index + 1));
    }
    const int from = rows.count * turn / turns, to = rows.count * (turn + 1) / turns;
    list.add_rows(rows.output, from, to), list.add_rows(rows.residual, from, to);
    const auto multiply = panels->mantissa_bits == kLut4 ? multiply_bands<true> : multiply_bands<false>;
    multiply(rows.bands + first, bands, depth, slab, list, index == 0, totals + panel);
  }
  F32 weight_sums[kTilePanels];
  PQ_FOR_UNROLLED (int i = 0; i < kTilePanels; ++i)
    weight_sums[i] = i < count ? load<F32>(panels[i].weight_sums) : F32{};
  for (int r = 0; r < rows.count; ++r) {
    const float zero_point = rows.bands[r / kBandRows * depth].zero_points[r % kBandRows];
    if (zero_point == 0) continue;
    PQ_FOR_UNROLLED (int i = 0; i < kTilePanels; ++i) totals[r * kRowVectors + i] -= zero_point * weight_sums[i];
  }
}

}  // namespace
}  // namespace pq
