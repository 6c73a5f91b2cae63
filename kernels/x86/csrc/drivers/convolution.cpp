// Convolution and linear layers as one matrix product: each output pixel's window is a row.
#include "windows.h"

namespace pq {
namespace {

constexpr int64_t kBlockRows = 256;
constexpr int64_t kBlockBytes = 128 << 10;  // rows and weights of this size each stay in the L2 cache

// How the product is cut into tasks. A task is a block of rows times a span of one group's panels.
struct Tiling {
  int threads;
  int64_t rows, panels;
  int64_t row_blocks, tile_panels;
  int64_t task_panels, column_parts, tasks_per_part;

  Tiling(const Geometry& g, const PackedWeights& w)
      : rows(g.batch * volume(g.output)), panels(ceil_div(w.outputs_per_group, kPanel)) {
    threads = threads_for((rows + 4) * w.groups * panels * (w.chunks + 2) * 6);
    tile_panels = w.chunks * kChunkBytes * kTilePanels <= kBlockBytes ? kTilePanels : kTilePanels / 2;
    const int64_t most_rows = std::clamp<int64_t>(kBlockBytes / (w.chunks * kChunk), 4 * kTileRows, kBlockRows);
    row_blocks = ceil_div(rows, most_rows);
    // Threads split the larger operand, so that only the smaller one is read by all of them.
    if (rows * w.groups >= panels * kPanel || panels < threads * tile_panels) {
      const int64_t enough_blocks = std::min(ceil_div(4 * threads, w.groups), ceil_div(rows, kTileRows));
      if (threads > 1) row_blocks = std::min(rows, round_up(std::max(row_blocks, enough_blocks), threads));
      task_panels = panels, column_parts = 1;
    } else {
      task_panels = tile_panels, column_parts = threads;
    }
    tasks_per_part = ceil_div(ceil_div(panels, task_panels), column_parts);
  }

  int64_t tasks(int64_t groups) const { return column_parts * row_blocks * groups * tasks_per_part; }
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
  // Tiles share a block's rows evenly, so that none is left with a few.
  int tile_start(int tile) const { return rows_.count * tile / tiles_; }
  Rows tile_rows(int tile) const {
    return {rows_.data + tile_start(tile) * rows_.stride, rows_.stride, tile_start(tile + 1) - tile_start(tile)};
  }

  void load_block(int64_t block) {
    thread_local Scratch<uint8_t> gathered, peaks;
    const int64_t row_block = block / w_.groups, channels = g_.channels / w_.groups;
    loaded_block_ = block;
    group_ = block % w_.groups;
    first_row_ = tiling_.rows * row_block / tiling_.row_blocks;
    const int count = tiling_.rows * (row_block + 1) / tiling_.row_blocks - first_row_;
    const bool rows_are_pixels = volume(g_.kernel) == 1 && volume(g_.stride) == 1 && g_.input == g_.output;
    if (rows_are_pixels && channels % kChunk == 0 && g_.channels % 1024 != 0) {
      rows_ = {input_.data + first_row_ * g_.channels + group_ * channels, g_.channels, count};
    } else {
      // An odd number of cache lines spreads a tile's rows over the cache's sets.
      const int64_t bytes = w_.chunks * kChunk, stride = bytes % 256 == 0 ? bytes + 64 : bytes;
      uint8_t* rows = gathered.reserve(count * stride + kChunk);
      gather_windows(input_, g_, w_.groups, group_, first_row_, count, rows, stride);
      rows_ = {rows, stride, count};
    }
    tiles_ = ceil_div(count, kTileRows);
    peaks_ = peaks.reserve(tiles_ * w_.chunks);
    for (int tile = 0; tile < tiles_; ++tile) micro_.find_peaks(tile_rows(tile), w_.chunks, peaks_ + tile * w_.chunks);
    std::fill_n(zero_points_, count, input_.zero_point);
    for (int r = 0; input_.per_image && r < count; ++r) {
      const RowQParams& image = input_.per_image[(first_row_ + r) / volume(g_.output)];
      zero_points_[r] = image.zero_point, row_scales_[r] = image.scale;
    }
  }

  void multiply_block(int64_t panel, int count) {
    const int64_t first = group_ * tiling_.panels + panel, channel = first * kPanel;
    const Panels panels{w_.data + first * w_.chunks * kChunkBytes, w_.limits + first * w_.chunks, w_.chunks, count};
    const int columns = std::min<int64_t>(count * kPanel, w_.outputs_per_group - panel * kPanel);
    // Each of the first four tiles fetches a quarter of the weights that come next.
    const int64_t bytes = count * w_.chunks * kChunkBytes;
    const bool more = first + 2 * count <= w_.groups * tiling_.panels;
    Tile sums;
    for (int tile = 0; tile < tiles_; ++tile) {
      const Rows rows = tile_rows(tile);
      const int row = tile_start(tile);
      const Prefetch next = more && tile < 4 ? Prefetch{panels.weights + bytes + tile * bytes / 4, 64} : Prefetch{panels.weights, 0};
      micro_.multiply(rows, peaks_ + tile * w_.chunks, zero_points_ + row, panels, w_.channels.weight_sums + channel,
                      next, sums);
      const Scaling scaling{w_.channels.scales + channel, w_.channels.bias + channel,
                            input_.per_image ? row_scales_ + row : nullptr};
      micro_.finish(sums, scaling, epilogue_,
                    {first_row_ + row, group_ * w_.outputs_per_group + panel * kPanel, rows.count, columns});
    }
  }

  const Activations& input_;
  const Geometry& g_;
  const PackedWeights& w_;
  const Epilogue& epilogue_;
  const Tiling& tiling_;
  const Microkernels& micro_;

  int64_t loaded_block_ = -1, group_ = 0, first_row_ = 0;
  Rows rows_{};
  int tiles_ = 0;
  uint8_t* peaks_ = nullptr;
  int32_t zero_points_[kBlockRows] = {};
  float row_scales_[kBlockRows] = {};
};

}  // namespace

void convolution(const Activations& input, const Geometry& geometry, const PackedWeights& weights,
                 const Epilogue& epilogue) {
  const Tiling tiling(geometry, weights);
  run_tasks(tiling.tasks(weights.groups), tiling.threads, Worker(input, geometry, weights, epilogue, tiling));
}

}  // namespace pq
