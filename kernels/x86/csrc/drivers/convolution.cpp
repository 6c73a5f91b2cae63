// Convolution and linear layers as one matrix product: each output pixel's window is a row.
#include <numeric>

#include "windows.h"

namespace pq {
namespace {

constexpr int64_t kBlockTiles = 8, kBlockRows = kBlockTiles * kTileRows;
constexpr int64_t kBlockBytes = 128 << 10;  // rows and weights of this size each stay in the L2 cache
constexpr int kHighZeroPoint = 40, kPanelsToCenter = 6;  // below either, centering rows costs more than it gains

// How the product is cut into tasks. A task is a block of tiles of rows times a span of one group's panels.
struct Tiling {
  int threads;
  int64_t rows, panels;
  int64_t tiles, row_blocks, tile_panels;
  int64_t task_panels, column_parts, tasks_per_part;

  Tiling(const Geometry& g, const PackedWeights& w)
      : rows(g.batch * volume(g.output)), panels(ceil_div(w.outputs_per_group, kPanel)), tiles(ceil_div(rows, kTileRows)) {
    const int64_t panel_bytes = w.chunks * kChunkBytes;  // a tile of rows takes about as many
    threads = threads_for((rows + 4) * w.groups * panels * (w.chunks + 2) * 6);
    tile_panels = panel_bytes * kTilePanels <= kBlockBytes ? kTilePanels : kTilePanels / 2;
    const int64_t most_tiles = std::clamp<int64_t>(kBlockBytes / panel_bytes, 4, kBlockTiles);
    // Threads split the larger operand, so that only the smaller one is read by all of them.
    if (rows * w.groups >= panels * kPanel || panels < threads * tile_panels) {
      tiles = std::min(round_up(tiles, ceil_div(threads, w.groups)), ceil_div(rows, 4));
      row_blocks = ceil_div(tiles, most_tiles);
      if (threads > 1) row_blocks = std::min(tiles, round_up(std::max(row_blocks, ceil_div(4 * threads, w.groups)), threads));
      task_panels = panels, column_parts = 1;
    } else {
      row_blocks = ceil_div(tiles, most_tiles), task_panels = tile_panels, column_parts = threads;
    }
    tasks_per_part = ceil_div(ceil_div(panels, task_panels), column_parts);
  }

  int64_t tasks(int64_t groups) const { return column_parts * row_blocks * groups * tasks_per_part; }
  int64_t first_tile(int64_t block) const { return tiles * block / row_blocks; }
  // Tiles share the rows evenly, in the fours that the microkernel takes.
  int64_t first_row(int64_t tile) const { return std::min(rows, ceil_div(rows, 4) * tile / tiles * 4); }
};

class Worker {
 public:
  Worker(const Activations& input, const Geometry& geometry, const PackedWeights& weights, const Epilogue& epilogue,
         const Tiling& tiling)
      : input_(input), g_(geometry), w_(weights), epilogue_(epilogue), tiling_(tiling), micro_(microkernels()) {}

  void operator()(int64_t task) {
    const int64_t blocks = tiling_.row_blocks * w_.groups, block = task / tiling_.tasks_per_part % blocks;
    const int64_t part = task / tiling_.tasks_per_part / blocks;
    const int64_t first = (part * tiling_.tasks_per_part + task % tiling_.tasks_per_part) * tiling_.task_panels;
    const int64_t end = std::min(first + tiling_.task_panels, tiling_.panels);
    if (first < end && block != loaded_block_) load_block(block);
    for (int64_t panel = first; panel < end; panel += tiling_.tile_panels) {
      multiply_block(panel, std::min(tiling_.tile_panels, end - panel));
    }
  }

 private:
  void load_block(int64_t block) {
    thread_local Scratch<RowChunk> scratch;
    const int64_t row_block = block / w_.groups;
    loaded_block_ = block;
    group_ = block % w_.groups;
    const int64_t first_tile = tiling_.first_tile(row_block);
    tiles_ = tiling_.first_tile(row_block + 1) - first_tile;
    first_row_ = tiling_.first_row(first_tile);
    const int rows = tiling_.first_row(first_tile + tiles_) - first_row_;
    std::fill_n(zero_points_, rows, input_.zero_point);
    for (int r = 0; input_.per_image && r < rows; ++r) {
      const RowQParams& image = input_.per_image[(first_row_ + r) / volume(g_.output)];
      zero_points_[r] = image.zero_point, row_scales_[r] = image.scale;
    }
    RowChunk* const chunks = scratch.reserve(tiles_ * w_.chunks);
    for (int tile = 0, row = 0; tile < tiles_; row += packed_[tile++].count) {
      packed_[tile] = pack(row, tiling_.first_row(first_tile + tile + 1) - first_row_ - row, chunks + tile * w_.chunks);
    }
  }

  PackedRows pack(int row, int count, RowChunk* chunks) const {
    micro_.pack_rows(windows(first_row_ + row, count), w_.chunks, chunks);
    const int32_t* const zero_points = zero_points_ + row;
    const int32_t total = std::accumulate(zero_points, zero_points + count, 0);
    const bool pays = count >= 4 && total >= kHighZeroPoint * count && tiling_.panels >= kPanelsToCenter;
    return {chunks, total ? zero_points : nullptr, count,
            pays && micro_.center_rows ? micro_.center_rows(zero_points, count, w_.chunks, chunks) : 0};
  }

  Rows windows(int64_t first, int count) const {
    thread_local Scratch<uint8_t> scratch;
    const int64_t channels = g_.channels / w_.groups;
    const int64_t stride = (w_.chunks / 4 + 1 | 1) * 64;  // an odd number of lines spreads the rows over the cache's sets
    const bool rows_are_pixels = volume(g_.kernel) == 1 && volume(g_.stride) == 1 && g_.input == g_.output;
    if (rows_are_pixels && channels % kChunk == 0) return {input_.data + first * g_.channels + group_ * channels, g_.channels, count};
    uint8_t* const rows = scratch.reserve(count * stride);
    gather_windows(input_, g_, w_.groups, group_, first, count, rows, stride);
    return {rows, stride, count};
  }

  void multiply_block(int64_t panel, int count) {
    const int64_t first = group_ * tiling_.panels + panel, channel = first * kPanel;
    const Panels panels{w_.data + first * w_.chunks * kChunkBytes, w_.limits + first * w_.chunks, w_.chunks, count};
    const int columns = std::min<int64_t>(count * kPanel, w_.outputs_per_group - panel * kPanel);
    // Each of the first four tiles fetches a quarter of the weights that come next.
    const int64_t bytes = count * w_.chunks * kChunkBytes;
    const bool more = first + 2 * count <= w_.groups * tiling_.panels;
    Tile sums;
    for (int tile = 0, row = 0; tile < tiles_; row += packed_[tile++].count) {
      const Region region{first_row_ + row, group_ * w_.outputs_per_group + panel * kPanel, packed_[tile].count, columns};
      const Prefetch next = more && tile < 4 ? Prefetch{panels.weights + bytes + tile * bytes / 4, 64} : Prefetch{};
      micro_.multiply(packed_[tile], panels, w_.channels.weight_sums + channel, next, sums);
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

  int64_t loaded_block_ = -1, group_ = 0, first_row_ = 0;
  int tiles_ = 0;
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
