// Many rows of int8 activations times low-bit weights.
//
// A slab of the weights is unpacked into the L1 cache, and all rows pass over it. The registers hold only one block's
// sums, and the totals stay in memory, which makes room for a tile that needs few loads.
#pragma once

#include "grouped.h"

namespace pq {
namespace {

constexpr int kSlabBlocks = 9;  // a slab then takes 20 kB
constexpr int kSlabRun = 6;     // rows that are multiplied at once
constexpr int kPassVectors = kPanelsInRegisters * kPerPanel;

// One block of the panels that are multiplied at once.
struct SlabBlock {
  I32 codes[kBlockSteps][kPassVectors];
  F32 scales[kPassVectors];
};

void unpack_slab(const GroupedPanel& panel, int64_t first, int blocks, int column, SlabBlock* slab) {
  with_codes<7>(panel, [&]<class Codes>(Codes unpacked) {
    int64_t group = first / panel.blocks_per_group, left = (group + 1) * panel.blocks_per_group - first;
    for (int b = 0; b < blocks; ++b) {
      const uint8_t* const packed = panel.codes + (first + b) * Codes::kStoredBits * kPlaneBytes;
      for (int v = 0; v < kPerPanel; ++v) {
        I32 codes[kBlockSteps];
        PQ_FOR_UNROLLED (int step = 0; step < kBlockSteps; ++step) codes[step] = unpacked(packed, step, v);
        PQ_FOR_UNROLLED (int step = 0; step < kBlockSteps; ++step) slab[b].codes[step][column + v] = codes[step];
        slab[b].scales[column + v] = per_group(panel, panel.scales, group, v);
      }
      if (--left == 0) ++group, left = panel.blocks_per_group;
    }
  });
}

// Lines to prefetch. Taken a few at a time between the products, they stall nothing.
struct Wanted {
  // Of a slab's codes and scales, and of the rows of an output and a residual.
  const char* lines[kTilePanels * kSlabBlocks * 8 + kGroupedRows * 2 * kTileColumns / 16];
  int count = 0, taken = 0, at_once = 0;

  void add(const void* first, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) lines[count++] = static_cast<const char*>(first) + at;
  }

  void add_slab(const GroupedPanel& panel, int64_t first) {
    const int64_t last = min(first + kSlabBlocks, panel.blocks) - 1, block_bytes = panel.bits * kPlaneBytes;
    const int64_t group = first / panel.blocks_per_group, group_bytes = kPanel * (panel.bfloat16 ? 2 : 4);
    add(panel.codes + first * block_bytes, (last + 1 - first) * block_bytes);
    add(static_cast<const char*>(panel.scales) + group * group_bytes,
        (last / panel.blocks_per_group + 1 - group) * group_bytes);
  }

  void add_rows(const Footprint& matrix, int first, int end) {
    for (int r = first; r < end; ++r) add(matrix.first + r * matrix.stride, matrix.bytes);
  }
};

template <int Steps, bool ScalesBlocks, int Count>
__attribute__((noinline)) void multiply_run(const RowBlock* band, int row, const SlabBlock* slab, int blocks,
                                            Wanted& wanted, F32* totals) {
  const int at_once = wanted.at_once, count = wanted.count;
  int taken = wanted.taken;
  for (const SlabBlock* const end = slab + blocks; slab < end; ++slab, ++band) {
    for (int i = 0; i < at_once && taken < count; ++i) __builtin_prefetch(wanted.lines[taken++], 0, 2);
    const auto codes = [&](int step, int v) PQ_INLINED { return pinned(slab->codes[step][v]); };
    const auto scales = [&](int v) PQ_INLINED { return slab->scales[v]; };
    add_block<Steps, ScalesBlocks, Count, kPassVectors>(*band, row, codes, scales, const_cast<F32*>(afresh(totals)));
  }
  wanted.taken = taken;
}

// The last run may take one row too many, which its band has room for.
void multiply_slab(const GroupedRows& rows, const GroupedPanel& panel, int64_t first, int blocks, const SlabBlock* slab,
                   Wanted& wanted, F32* totals) {
  wanted.at_once = wanted.count / ((rows.count + kSlabRun - 1) / kSlabRun * blocks) + 1;
  with_codes<7>(panel, [&]<class Codes>(Codes) {
    for (int row = 0; row < rows.count;) {
      const auto take = [&](auto height) {
        const RowBlock* const band = rows.bands + row / kBandRows * panel.blocks + first;
        multiply_run<safe_steps(Codes::kBits), Codes::kScalesBlocks, height>(band, row % kBandRows, slab, blocks,
                                                                             wanted, totals + row * kRowVectors);
        row += height;
      };
      rows.count - row >= kSlabRun - 1 ? take(Constant<kSlabRun>()) : take(Constant<2>());
    }
  });
}

void multiply_grouped(const GroupedRows& rows, const GroupedPanel* panels, int count, int following, float* sums) {
  const int64_t depth = panels->blocks, slabs = (depth + kSlabBlocks - 1) / kSlabBlocks;
  const int64_t turns = (count + kPanelsInRegisters - 1) / kPanelsInRegisters * slabs;
  F32* const totals = reinterpret_cast<F32*>(sums);
  __builtin_memset(sums, 0, (rows.count + 1) * kTileColumns * sizeof(float));
  for (int64_t turn = 0; turn < turns; ++turn) {
    const int panel = turn / slabs * kPanelsInRegisters, next = (turn + 1) / slabs * kPanelsInRegisters;
    const int64_t first = depth * (turn % slabs) / slabs, end = depth * (turn % slabs + 1) / slabs;
    SlabBlock slab[kSlabBlocks];
    Wanted wanted;
    for (int i = 0; i < kPanelsInRegisters; ++i) {
      unpack_slab(panels[min(panel + i, count - 1)], first, end - first, i * kPerPanel, slab);
      if (next + i < count + following) wanted.add_slab(panels[next + i], end % depth);
    }
    const int from = rows.count * turn / turns, to = rows.count * (turn + 1) / turns;
    wanted.add_rows(rows.output, from, to), wanted.add_rows(rows.residual, from, to);
    multiply_slab(rows, *panels, first, end - first, slab, wanted, totals + panel * kPerPanel);
  }
  for (int r = 0; r < rows.count; ++r) {
    const float zero_point = rows.bands[r / kBandRows * depth].zero_points[r % kBandRows];
    for (int i = 0; i < count; ++i) {
      store_totals(totals + r * kRowVectors + i * kPerPanel, zero_point, panels[i].weight_sums,
                   sums + r * kTileColumns + i * kPanel);
    }
  }
}

}  // namespace
}  // namespace pq
