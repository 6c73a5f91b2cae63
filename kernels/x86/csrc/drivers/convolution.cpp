// Convolution and linear layers as one GEMM: each output pixel's window is a row.
#include <numeric>

#include "windows.h"

namespace pq {
namespace {

constexpr int64_t kBlockTiles = 4, kBlockRows = kBlockTiles * kTileRows;
constexpr int64_t kShortRowBytes = 16 << 10;  // so many stay in the L1 cache
constexpr int64_t kLongTap = 128;             // of so many channels, it is worth a piece of its own
constexpr int kMostSkippedTaps = 32;
constexpr int kHighZeroPoint = 16;  // below it, columns have no floors to speak of

constexpr auto kInOrder = [] {
  std::array<int64_t, kBlockRows> rows;
  std::iota(rows.begin(), rows.end(), 0);
  return rows;
}();

// How the GEMM is cut into tasks. A task is a block of tiles of rows times some spans of one group's panels.
struct Tiling {
  const GemmKernel& gemm = microkernels().gemm;
  bool to_bytes;  // whether sums go from the registers to the output
  int threads;
  int64_t rows, panels;
  int64_t tiles, row_blocks;
  int64_t spans, column_parts = 1, tasks_per_part = 1;

  Tiling(const Activations& input, const Geometry& g, const PackedWeights& w, const Epilogue& epilogue)
      : to_bytes(gemm.multiply_to_bytes && !input.per_image && epilogue.only_requantizes()),
        rows(g.batch * volume(g.output)),
        panels(ceil_div(w.outputs_per_group, kPanel)),
        tiles(ceil_div(rows, gemm.tile_rows)) {
    const int64_t depth = w.chunks * kChunk, columns = panels * kPanel;
    const int64_t block_bytes = gemm.block_bytes;
    const int64_t new_bytes =
        gemm.pack_rows ? depth : ceil_div(depth * std::min(g.stride[2], g.kernel[2]), g.kernel[2]);  // of each row
    threads = threads_for((rows + 4) * w.groups * panels * (w.chunks + 2) * 6);
    spans =
        ceil_div(panels, depth * gemm.tile_panels * kPanel <= block_bytes ? gemm.tile_panels : gemm.tile_panels / 2);
    const int64_t most_tiles = std::clamp<int64_t>(block_bytes / (depth * gemm.tile_rows), 1, kBlockTiles);
    // Threads that split the rows all read the weights. Those that split the columns all read the rows, and
    // the next layer finds half of its input in another core's cache.
    const bool hides_weights = gemm.hides_weights && threads > 1 && rows >= gemm.tile_rows * threads;
    if (hides_weights || depth * columns <= rows * w.groups * (depth + columns / 2) || panels < 2 * threads) {
      // Short sums take more rows at once, to spare the work between calls: in one tile, if they need no Tile.
      const int64_t at_once = std::clamp<int64_t>(
          std::min(kShortRowBytes / (new_bytes * gemm.tile_rows), tiles / (4 * threads)), 1, kBlockTiles);
      if (to_bytes) tiles = ceil_div(tiles, at_once);
      tiles = std::min(round_up(tiles, ceil_div(threads, w.groups)), ceil_div(rows, gemm.row_unit));
      row_blocks = std::min(tiles, depth * columns > block_bytes ? round_up(ceil_div(tiles, most_tiles), threads)
                                   : to_bytes || at_once == 1    ? tiles
                                                                 : round_up(ceil_div(tiles, at_once), threads));
      if (row_blocks * w.groups < 8 * threads) tasks_per_part = spans;
    } else {
      row_blocks = ceil_div(tiles, most_tiles);
      spans = round_up(spans, threads), column_parts = threads, tasks_per_part = spans / threads;
    }
  }

  int64_t tasks(int64_t groups) const { return column_parts * row_blocks * groups * tasks_per_part; }
  int64_t spans_per_task() const { return spans / (column_parts * tasks_per_part); }
  int64_t first_panel(int64_t span) const { return panels * span / spans; }
  int64_t first_tile(int64_t block) const { return tiles * block / row_blocks; }
  // Tiles share the rows evenly.
  int64_t first_row(int64_t tile) const {
    return std::min(rows, ceil_div(rows, gemm.row_unit) * tile / tiles * gemm.row_unit);
  }
};

// Where rows are read from: straight from the input, if the microkernels can take a tap or a line as a piece.
enum class Source { kPixels, kTaps, kLines, kCopies };

Source source_for(const Activations& input, const Geometry& g, int64_t groups) {
  const int unit = microkernels().gemm.piece_unit;
  const bool has_lines = groups == 1 && g.dilation[2] == 1 && g.kernel[2] > 1 && g.kernel[2] * g.channels % unit == 0;
  if (has_lines && (g.channels < kLongTap || input.per_image)) return Source::kLines;
  if (g.channels / groups % unit) return Source::kCopies;
  if (volume(g.kernel) > 1 && g.channels / groups < kChunk) return Source::kCopies;  // such short pieces are slower
  if (g.is_pointwise()) return Source::kPixels;
  return input.per_image ? Source::kCopies : Source::kTaps;  // each image would need its own padding
}

// Small images are up to a fifth padding, and dilated windows far more. Finding it pays for wide layers.
bool gains_from_skipping(const Activations& input, const Geometry& g, const PackedWeights& w) {
  const bool is_mostly_padded = 3 * g.padding[1] > g.input[1] && g.dilation[1] > 1;
  return microkernels().gemm.skipping_rows && (input.zero_point == 0 || is_mostly_padded) && volume(g.kernel) > 1 &&
         volume(g.kernel) <= kMostSkippedTaps && g.channels * w.outputs_per_group >= 128 * 128 * w.groups;
}

class Worker {
 public:
  Worker(const Activations& input, const Geometry& geometry, const PackedWeights& weights, const Epilogue& epilogue,
         const Tiling& tiling)
      : input_(input), g_(geometry), w_(weights), epilogue_(epilogue), tiling_(tiling), micro_(microkernels()) {}
  Worker(const Worker& idle)
      : Worker(idle.input_, idle.g_, idle.w_, idle.epilogue_, idle.tiling_) {}  // its tables hold nothing yet

  void operator()(int64_t task) {
    const int64_t blocks = tiling_.row_blocks * w_.groups, block = task / tiling_.tasks_per_part % blocks;
    const int64_t part = task / tiling_.tasks_per_part / blocks;
    const int64_t count = tiling_.spans_per_task(),
                  first = (part * tiling_.tasks_per_part + task % tiling_.tasks_per_part) * count;
    if (block != loaded_block_) load_block(block);
    for (int64_t span = first; span < first + count; ++span)
      multiply_block(tiling_.first_panel(span), tiling_.first_panel(span + 1));
  }

 private:
  void load_block(int64_t block) {
    thread_local Scratch<RowChunk> scratch;
    const int64_t row_block = block / w_.groups;
    const bool same_rows = loaded_block_ >= 0 && loaded_block_ / w_.groups == row_block;
    loaded_block_ = block;
    group_ = block % w_.groups;
    const int64_t first_tile = tiling_.first_tile(row_block);
    tiles_ = tiling_.first_tile(row_block + 1) - first_tile;
    first_row_ = tiling_.first_row(first_tile);
    block_rows_ = tiling_.first_row(first_tile + tiles_) - first_row_;
    if (source_ == Source::kTaps && !same_rows) taps_ = locate_taps(input_, g_, first_row_, block_rows_);
    if (source_ == Source::kLines) taps_ = locate_lines(input_, g_, first_row_, block_rows_);
    for (int tile = 0; skips_padding_ && !same_rows && tile < tiles_; ++tile) {
      const int row = tiling_.first_row(first_tile + tile) - first_row_,
                end = tiling_.first_row(first_tile + tile + 1) - first_row_;
      gather_borders(taps_, micro_.gemm.skipping_rows, row, end - row, order_ + row, padded_pieces_ + row);
    }
    for (int r = 0; input_.per_image && r < block_rows_; ++r) {
      const RowQParams& image = input_.per_image[(first_row_ + r) / volume(g_.output)];
      zero_points_[r] = image.zero_point, row_scales_[r] = image.scale;
    }
    const Rows all = block_rows();
    RowChunk* const chunks = micro_.gemm.pack_rows ? scratch.reserve(tiles_ * w_.chunks) : nullptr;
    for (int tile = 0, row = 0; tile < tiles_; row += rows_[tile++].count) {
      TileRows& rows =
          rows_[tile] = {all, nullptr, false, input_.zero_point, input_.per_image ? zero_points_ + row : nullptr};
      rows.starts += row, rows.count = tiling_.first_row(first_tile + tile + 1) - first_row_ - row;
      if (chunks) pack(rows, chunks + tile * w_.chunks);
      if (skips_padding_) rows.padded_pieces = padded_pieces_ + row;
    }
  }

  Rows block_rows() {
    thread_local Scratch<uint8_t> scratch;
    const int64_t channels = g_.channels / w_.groups;
    if (source_ == Source::kTaps) return {taps_.table, block_rows_, group_ * channels, volume(g_.kernel), channels};
    if (source_ == Source::kLines) return {taps_.table, block_rows_, 0, taps_.taps, g_.kernel[2] * channels};
    const uint8_t* first = input_.data + first_row_ * g_.channels + group_ * channels;
    int64_t stride = g_.channels;
    if (source_ == Source::kCopies) {
      stride = (w_.chunks / 4 + 1 | 1) * 64;  // an odd number of lines spreads the rows over the cache's sets
      gather_windows(input_, g_, w_.groups, group_, first_row_, block_rows_, scratch.reserve(block_rows_ * stride),
                     stride);
      first = scratch.data();
    }
    for (int r = 0; r < block_rows_; ++r) starts_[r] = first + r * stride;
    return {starts_, 0, 0, 1, volume(g_.kernel) * channels};
  }

  void pack(TileRows& rows, RowChunk* chunks) const {
    const int32_t* const each = rows.zero_points;
    rows.has_floors =
        (each ? std::accumulate(each, each + rows.count, 0) / rows.count : rows.zero_point) >= kHighZeroPoint;
    rows.chunks = chunks;
    micro_.gemm.pack_rows(rows, rows.has_floors, chunks);
  }

  void multiply_padding(Panels panels, const int32_t* weight_sums, Tile& sums) {
    const int64_t channels = g_.channels / w_.groups;
    for (int tap = 0; tap < taps_.taps; ++tap, panels.weights += channels * kPanel) {
      micro_.gemm.multiply({{&taps_.padding, 0, 0, 1, channels, 1}}, panels, weight_sums, sums);
      std::copy_n(sums.sums[0], panels.columns, padding_sums_[tap]);
    }
  }

  void multiply_block(int64_t panel, int64_t end) {
    const int64_t first = group_ * tiling_.panels + panel, channel = first * kPanel;
    const int columns = std::min(end * kPanel, w_.outputs_per_group) - panel * kPanel;
    Tile sums;
    for (int tile = 0, row = 0; tile < tiles_; row += rows_[tile++].count) {
      const Region region{first_row_ + row, group_ * w_.outputs_per_group + panel * kPanel, rows_[tile].count, columns,
                          skips_padding_ ? order_ + row : kInOrder.data()};
      const Panels panels{
          w_.data + first * w_.chunks * kChunkBytes, w_.limits + first * w_.chunks, w_.chunks, columns, tile, tiles_};
      if (skips_padding_ && input_.zero_point) {
        if (tile == 0) multiply_padding(panels, w_.channels.weight_sums + channel, sums);
        rows_[tile].padding_sums = padding_sums_[0];
      }
      const Scaling scaling{w_.channels.scales + channel, w_.channels.bias + channel,
                            input_.per_image ? row_scales_ + row : nullptr};
      if (tiling_.to_bytes) {
        micro_.gemm.multiply_to_bytes(rows_[tile], panels, w_.channels.weight_sums + channel, scaling, epilogue_,
                                      region);
      } else {
        rows_[tile].output = footprint(epilogue_.output, region),
        rows_[tile].residual = footprint(epilogue_.residual, region);
        micro_.gemm.multiply(rows_[tile], panels, w_.channels.weight_sums + channel, sums);
        micro_.finish(sums, scaling, epilogue_, region);
      }
    }
  }

  const Activations& input_;
  const Geometry& g_;
  const PackedWeights& w_;
  const Epilogue& epilogue_;
  const Tiling& tiling_;
  const Microkernels& micro_;
  const Source source_ = source_for(input_, g_, w_.groups);
  const bool skips_padding_ = source_ == Source::kTaps && gains_from_skipping(input_, g_, w_);

  int64_t loaded_block_ = -1, group_ = 0, first_row_ = 0;
  int tiles_ = 0, block_rows_ = 0;
  Taps taps_;
  const uint8_t* starts_[kBlockRows];
  TileRows rows_[kBlockTiles];
  int32_t zero_points_[kBlockRows];
  float row_scales_[kBlockRows];
  int32_t padding_sums_[kMostSkippedTaps][kTileColumns];
  int64_t order_[kBlockRows];
  std::uint32_t padded_pieces_[kBlockRows];
};

}  // namespace

void convolution(const Activations& input, const Geometry& geometry, const PackedWeights& weights,
                 const Epilogue& epilogue) {
  if (streamed_linear(input, geometry, weights, epilogue)) return;
  constexpr int64_t kFewOutputs = 4;  // which are better widened first, even for AMX
  if (weights.outputs_per_group > kFewOutputs && amx_convolution(input, geometry, weights, epilogue)) return;
  if (suits_sliding(geometry, weights)) return sliding_convolution(input, geometry, weights, epilogue);
  if (!narrow_convolution(input, geometry, weights, epilogue)) tiled_convolution(input, geometry, weights, epilogue);
}

void tiled_convolution(const Activations& input, const Geometry& geometry, const PackedWeights& weights,
                       const Epilogue& epilogue) {
  if (amx_convolution(input, geometry, weights, epilogue)) return;
  const Tiling tiling(input, geometry, weights, epilogue);
  run_tasks(tiling.tasks(weights.groups), tiling.threads, Worker(input, geometry, weights, epilogue, tiling));
}

}  // namespace pq
