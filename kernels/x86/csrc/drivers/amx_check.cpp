// Compares the AMX microkernels with those for VNNI when the library loads. It calls no driver, since the first driver
// may be the one that is loading it.
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "../amx.h"
#include "runtime.h"

namespace pq {
namespace {

// Random bytes at the start of a cache line.
template <class T>
class Noise {
 public:
  explicit Noise(int64_t count) : data_(scratch_.reserve(count)) {
    std::minstd_rand random(count);
    std::generate_n(reinterpret_cast<uint8_t*>(data_), count * sizeof(T), [&] { return random() >> 8; });
  }
  operator T*() const { return data_; }

 private:
  Scratch<T> scratch_;
  T* const data_;
};

// Three tiles of rows by three panels take every shape of pass.
bool products_agree(const Microkernels& table, int step_bytes, int step_count, bool quantized) {
  constexpr int kRows = 3 * kAmxRows, kColumns = 3 * kPanel, kZeroPoint = 3;
  const int64_t depth = step_bytes * step_count, chunks = ceil_div(depth, kChunk), panel_bytes = chunks * kChunkBytes;
  const Noise<uint8_t> input(kRows * depth);
  const Noise<int8_t> weights(3 * panel_bytes);
  const std::vector<int32_t> weight_sums(kTileColumns, 1000);
  const std::vector<float> scales(kTileColumns, quantized ? 0x1p-11f : 1), bias(kTileColumns, 128);
  std::vector<float> expected(kRows * kColumns), actual(expected);
  const auto into = [&](std::vector<float>& output) {
    return Epilogue{{output.data(), kColumns, quantized}, {}, Activation::kNone, 0, -INFINITY, INFINITY};
  };

  const uint8_t* rows[kRows];
  for (int r = 0; r < kRows; ++r) rows[r] = input + r * depth;
  TileRows given{};
  given.starts = rows, given.pieces = 1, given.piece_bytes = depth, given.count = kRows, given.zero_point = kZeroPoint;
  Tile tile;
  table.gemm.multiply(given, {weights, nullptr, chunks, kColumns, 0, 1}, weight_sums.data(), tile);
  table.finish(tile, {scales.data(), bias.data()}, into(expected), {0, 0, kRows, kColumns});

  const uint8_t* const tiles[] = {rows[0], rows[kAmxRows], rows[2 * kAmxRows]};
  int32_t outputs[kRows];
  std::iota(outputs, outputs + kRows, 0);
  std::vector<AmxStep> steps;
  for (int64_t at = 0; at < depth; at += step_bytes) steps.push_back({at, weights + at * kPanel, panel_bytes});
  const AmxSpan span{.columns = kColumns};
  table.amx->multiply({tiles, 3, depth, 0, outputs, kZeroPoint, nullptr, steps.data(), step_count, step_bytes,
                       weight_sums.data(), scales.data(), bias.data()},
                      &span, 1, into(actual));
  return std::memcmp(actual.data(), expected.data(), actual.size() * sizeof(float)) == 0;
}

// The scales are ones and the totals small, so that floats hold them exactly in any order.
bool grouped_products_agree(const Microkernels& table, int64_t blocks_per_group, int mantissa_bits = kInteger) {
  constexpr int kRows = 2 * kBandRows, kBlocks = 5, kPanels = 3, kBits = 4;
  const int zero = mantissa_bits == kLut4 ? kLut4Zero : 8;
  const Noise<uint8_t> input(kRows * kBlocks * kBlock), codes(kPanels * kBlocks * kBits * kPlaneBytes);
  const Noise<RowBlock> bands(2 * kBlocks);
  for (int r = 0; r < kRows; ++r)
    table.center_row(input + r * kBlocks * kBlock, kBlocks, zero, bands + r / kBandRows * kBlocks, r % kBandRows);
  for (int i = 0; i < 2 * kBlocks * kBandRows; ++i) bands[i / kBandRows].scales[i % kBandRows] = 1 + i % 5;
  const std::vector<float> ones(kBlocks * kPanel, 1);
  GroupedPanel panels[kPanels];
  for (int i = 0; i < kPanels; ++i) {
    panels[i] = {codes + i * kBlocks * kBits * kPlaneBytes,
                 kBits,
                 mantissa_bits,
                 kBlocks,
                 ceil_div(kBlocks, blocks_per_group),
                 blocks_per_group,
                 ones.data(),
                 nullptr,
                 false,
                 float(zero),
                 ones.data()};
  }
  Tile expected, actual;
  table.multiply_grouped({bands, kRows}, panels, kPanels, 0, expected.floats[0]);
  table.amx->multiply_grouped({bands, kRows}, panels, kPanels, 0, actual.floats[0]);
  for (int r = 0; r < kRows; ++r) {
    if (!std::equal(actual.floats[r], actual.floats[r] + kPanels * kPanel, expected.floats[r])) return false;
  }
  return true;
}

bool word_products_agree(const Microkernels& table, int64_t depth) {
  constexpr int kRows = 2 * kAmxRows, kColumns = 3 * kPanel;
  const Noise<int32_t> a(kRows * depth), b(depth * kColumns);
  Tile expected{}, actual{};
  table.multiply_pairs({a, depth}, {b, kColumns}, {kRows, depth, kColumns}, {}, &expected, kTileColumns);
  const int64_t panel_dwords = ceil_div(depth, kStepPairs) * kSplitDwords;
  const Noise<int32_t> split(kColumns / kPanel * panel_dwords);
  table.amx->split_panels({b, kColumns}, {0, depth, kColumns}, split);
  table.amx->multiply_split({a, depth}, {split, 0, panel_dwords}, {kRows, depth, kColumns}, actual.sums[0],
                            kTileColumns);
  return std::memcmp(&actual, &expected, sizeof actual) == 0;
}

}  // namespace

bool amx_agrees_with_vnni(const Microkernels& table) {
  if (products_agree(table, 64, 7, false) && products_agree(table, 48, 3, true) &&
      products_agree(table, 12, 1, false) && grouped_products_agree(table, 1) && grouped_products_agree(table, 2) &&
      grouped_products_agree(table, 2, kLut4) && word_products_agree(table, 32) && word_products_agree(table, 70))
    return true;
  std::fputs(
      "pt2e_quant warns: its AMX kernels give other results than those for VNNI on this machine, so it is using VNNI. "
      "Please report this. PT2E_QUANT_ISA=avx512_vnni skips the check.\n",
      stderr);
  return false;
}

}  // namespace pq
