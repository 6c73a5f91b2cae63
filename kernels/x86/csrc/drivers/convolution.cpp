// Convolution and linear layers as one matrix product: each output pixel's window is a row.
#include <numeric>

#include "windows.h"

namespace pq {
namespace {

constexpr int64_t kBlockTiles = 4, kBlockRows = kBlockTiles * kTileRows;
constexpr int64_t kBlockBytes = 160 << 10;  // rows and weights of this size each stay in the L2 cache
constexpr int kHighZeroPoint = 16;          // below it, columns have no floors to speak of

// How the product is cut into tasks. A task is a block of tiles of rows times some spans of one group's panels.
struct Tiling {
  int threads;
  int64_t rows, panels;
  int64_t tiles, row_blocks;
  int64_t spans, column_parts = 1, tasks_per_part = 1;

  Tiling(const Geometry& g, const PackedWeights& w)
      : rows(g.batch * volume(g.output)), panels(ceil_div(w.outputs_per_group, kPanel)), tiles(ceil_div(rows, kTileRows)) {
    const int64_t depth = w.chunks * kChunk, columns = panels * kPanel;
    threads = threads_for((rows + 4) * w.groups * panels * (w.chunks + 2) * 6);
    spans = ceil_div(panels, depth * kTileColumns <= kBlockBytes ? kTilePanels : kTilePanels / 2);
    const int64_t most_tiles = std::clamp<int64_t>(kBlockBytes / (depth * kTileRows), 1, kBlockTiles);
    // Threads that split the rows all read the weights. Those that split the columns all read the rows, and
    // the next layer finds half of its input in another core's cache.
    if (depth * columns <= rows * w.groups * (depth + columns / 2) || panels < 2 * threads) {
      tiles = std::min(round_up(tiles, ceil_div(threads, w.groups)), ceil_div(rows, 4));
      row_blocks = depth * columns <= kBlockBytes ? tiles : std::min(tiles, round_up(ceil_div(tiles, most_tiles), threads));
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
  // Tiles share the rows evenly, in the fours that the microkernel takes.
  int64_t first_row(int64_t tile) const { return std::min(rows, ceil_div(rows, 4) * tile / tiles * 4); }
};

// Where rows are packed from: straight from the input, if each tap is a whole number of chunks.
enum class Source { kPixels, kTaps, kCopies };

Source source_for(const Activations& input, const Geometry& g, int64_t groups) {
  if (g.channels / groups % kChunk) return Source::kCopies;
  if (volume(g.kernel) == 1 && volume(g.stride) == 1 && g.input == g.output) return Source::kPixels;
  return input.per_image ? Source::kCopies : Source::kTaps;  // each image would need its own padding
}

class Worker {
 public:
  Worker(const Activations& input, const Geometry& geometry, const PackedWeights& weights, const Epilogue& epilogue,
         const Tiling& tiling)
      : input_(input), g_(geometry), w_(weights), epilogue_(epilogue), tiling_(tiling), micro_(microkernels()) {}

  void operator()(int64_t task) {
    const int64_t blocks = tiling_.row_blocks * w_.groups, block = task / tiling_.tasks_per_part % blocks;
    const int64_t part = task / tiling_.tasks_per_part / blocks;
    const int64_t count = tiling_.spans_per_task(), first = (part * tiling_.tasks_per_part + task % tiling_.tasks_per_part) * count;
    if (block != loaded_block_) load_block(block);
    for (int64_t span = first; span < first + count; ++span) multiply_block(tiling_.first_panel(span), tiling_.first_panel(span + 1));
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
    for (int r = 0; input_.per_image && r < block_rows_; ++r) {
      const RowQParams& image = input_.per_image[(first_row_ + r) / volume(g_.output)];
      zero_points_[r] = image.zero_point, row_scales_[r] = image.scale;
    }
    RowChunk* const chunks = scratch.reserve(tiles_ * w_.chunks);
    for (int tile = 0, row = 0; tile < tiles_; row += packed_[tile++].count) {
      packed_[tile] = pack(row, tiling_.first_row(first_tile + tile + 1) - first_row_ - row, chunks + tile * w_.chunks);
    }
  }

  PackedRows pack(int row, int count, RowChunk* chunks) const {
    const int32_t* const zero_points = input_.per_image ? zero_points_ + row : nullptr;
    const int32_t typical = zero_points ? std::accumulate(zero_points, zero_points + count, 0) / count : input_.zero_point;
    const bool floors = typical >= kHighZeroPoint && !micro_.vnni;
    const int64_t channels = g_.channels / w_.groups, first = first_row_ + row;
    const uint8_t* starts[kTileRows];
    if (source_ == Source::kPixels) {
      for (int r = 0; r < count; ++r) starts[r] = input_.data + (first + r) * g_.channels;
      micro_.pack_rows({starts, group_ * channels, count}, w_.chunks, floors, chunks);
    } else if (source_ == Source::kTaps) {
      for (int64_t tap = 0, each = channels / kChunk; tap < volume(g_.kernel); ++tap) {
        micro_.pack_rows({taps_ + tap * block_rows_ + row, group_ * channels, count}, each, floors, chunks + tap * each);
      }
    } else {
      thread_local Scratch<uint8_t> scratch;
      const int64_t stride = (w_.chunks / 4 + 1 | 1) * 64;  // an odd number of lines spreads the rows over the cache's sets
      uint8_t* const rows = scratch.reserve(count * stride);
      gather_windows(input_, g_, w_.groups, group_, first, count, rows, stride);
      for (int r = 0; r < count; ++r) starts[r] = rows + r * stride;
      micro_.pack_rows({starts, 0, count}, w_.chunks, floors, chunks);
    }
    return {chunks, count, floors, input_.zero_point, zero_points};
  }

  void multiply_block(int64_t panel, int64_t end) {
    const int64_t first = group_ * tiling_.panels + panel, channel = first * kPanel;
    const int columns = std::min(end * kPanel, w_.outputs_per_group) - panel * kPanel;
    Tile sums;
    for (int tile = 0, row = 0; tile < tiles_; row += packed_[tile++].count) {
      const Region region{first_row_ + row, group_ * w_.outputs_per_group + panel * kPanel, packed_[tile].count, columns};
      const Panels panels{w_.data + first * w_.chunks * kChunkBytes, w_.limits + first * w_.chunks, w_.chunks, columns, tile == 0};
      micro_.multiply(packed_[tile], panels, w_.channels.weight_sums + channel, sums);
      const Scaling scaling{w_.channels.scales + channel, w_.channels.bias + channel,
                            input_.per_image ? row_scales_ + row : nullptr};
      micro_.finish(sums, scaling, epilogue_, region);
    }
  }

  const Activations& input_;
  const Geometry& g_;
  const PackedWeights& w_;
  const Epilogue& epilogue_;
  const Tiling& tiling_;
  const Microkernels& micro_;
  const Source source_ = source_for(input_, g_, w_.groups);

  int64_t loaded_block_ = -1, group_ = 0, first_row_ = 0;
  int tiles_ = 0, block_rows_ = 0;
  const uint8_t* const* taps_ = nullptr;
  PackedRows packed_[kBlockTiles] = {};
  int32_t zero_points_[kBlockRows] = {};
  float row_scales_[kBlockRows] = {};
};

}  // namespace

void convolution(const Activations& input, const Geometry& geometry, const PackedWeights& weights,
                 const Epilogue& epilogue) {
  if (streamed_linear(input, geometry, weights, epilogue)) return;
  const Tiling tiling(geometry, weights);
  run_tasks(tiling.tasks(weights.groups), tiling.threads, Worker(input, geometry, weights, epilogue, tiling));
}

}  // namespace pq
