// Convolution and linear layers on AMX tiles. docs/x86.md explains the estimates of cycles.
#include <cmath>

#include "amx_band.h"

namespace pq {
namespace {

constexpr int64_t kFewestRows = 8;               // fewer only wait for their weights, as VNNI does
constexpr int64_t kBandBytes = 640 << 10;        // so many stay in the L2 cache of 2 MB
constexpr int64_t kKeptWeightBytes = 768 << 10;  // and beside them so many weights
constexpr int64_t kBlockRows = 256, kMostBlockRows = 4096;
constexpr int64_t kBytesPerCycle = 10;  // from the L3 cache, or from another core
constexpr int64_t kTaskCycles = 40'000;

// A window is cut into runs of bytes that are adjacent in the band, and each run into steps of one size.
struct Depth {
  int64_t runs, run_bytes, steps_per_run;
  int step_bytes;
  int64_t packed_bytes;  // of each output's weights, with their padding of zeros

  Depth(const BandLayout& band, const PackedWeights& w) : packed_bytes(w.chunks * kChunk) {
    const Geometry& g = band.g;
    const int64_t taps = w.groups == 1 && g.dilation[2] == 1 && band.pixel_bytes == g.channels ? g.kernel[2] : 1;
    runs = volume(g.kernel) / taps, run_bytes = taps * g.channels / w.groups;
    steps_per_run = ceil_div(run_bytes, kAmxBytes);
    step_bytes = round_up(ceil_div(run_bytes, steps_per_run), steps_per_run == 1 ? 4 : kChunk);
  }

  int64_t steps() const { return runs * steps_per_run; }
  int64_t within_run(int64_t step) const { return step % steps_per_run * step_bytes; }
  int64_t first_weight(int64_t step) const { return step / steps_per_run * run_bytes + within_run(step); }
  int64_t weights_of(int64_t step) const { return std::min<int64_t>(step_bytes, run_bytes - within_run(step)); }
  // A step that passes the end of its run needs zeros there, and one that starts within a dword needs a shift.
  bool needs_copy(int64_t step) const {
    const bool ends_in_zeros = step + 1 == steps() && first_weight(step) + step_bytes <= packed_bytes;
    return first_weight(step) % 4 || (weights_of(step) < step_bytes && !ends_in_zeros);
  }
  int64_t copies() const {
    if (run_bytes % step_bytes == 0) return 0;
    int64_t count = 0;
    for (int64_t step = 0; step < steps(); ++step) count += needs_copy(step);
    return count;
  }
};

// Writes `count` weights of each output of a panel, from its `first` on, and zeros up to `size`.
void copy_weights(const int8_t* panel, int64_t first, int64_t count, int64_t size, int8_t* target) {
  const int shift = first % 4;
  const int8_t* source = panel + first / 4 * kStepBytes;
  for (; size > 0; size -= 4, count -= 4, source += kStepBytes, target += kStepBytes) {
    const int kept = std::clamp<int64_t>(count, 0, 4);
    std::uint32_t low[kPanel] = {}, high[kPanel] = {};
    if (kept > 0) std::memcpy(low, source, kStepBytes);
    if (shift + kept > 4) std::memcpy(high, source + kStepBytes, kStepBytes);
    const std::uint32_t mask = (std::uint64_t(1) << 8 * kept) - 1;
    for (int n = 0; n < kPanel; ++n) low[n] = (low[n] >> 8 * shift | high[n] << (31 - 8 * shift) << 1) & mask;
    std::memcpy(target, low, kStepBytes);
  }
}

// Roughly the share of the taps that are not padding. VNNI skips the rest, which may be most of a dilated window.
double share_in_image(const Geometry& g) {
  double share = 1;
  for (int axis = 0; axis < 3; ++axis) {
    if (g.dilation[axis] == 1 || g.padding[axis] == 0) continue;
    double seen = 0;
    for (int64_t tap = 0; tap < g.kernel[axis]; ++tap)
      seen += std::max<int64_t>(g.input[axis] - std::abs(tap * g.dilation[axis] - g.padding[axis]), 0);
    share *= seen / (g.kernel[axis] * g.input[axis]);
  }
  return share;
}

// A task is a block of rows times a piece of one part of the spans. Each thread starts on its own part or blocks.
struct Plan {
  const BandLayout band;
  const Depth depth;
  const int64_t rows, panels, spans_per_group, spans, copies;
  double tile_cycles, vnni_cycles;
  int threads;
  int64_t parts = 1, row_parts = 1, blocks, pieces;

  Plan(const Activations& input, const Geometry& g, const PackedWeights& w)
      : band(input, g, w.outputs_per_group),
        depth(band, w),
        rows(g.batch * volume(g.output)),
        panels(ceil_div(w.outputs_per_group, kPanel)),
        spans_per_group(ceil_div(panels, kTilePanels)),
        spans(spans_per_group * w.groups),
        copies(depth.copies()) {
    // Tiles are taken to reach 60% of their peak and to hide none of their stores, and VNNI to reach 90% of its own.
    const double all_panels = panels * w.groups, positions = band.position_of(rows - 1) + 1;
    const double tiles =
        std::min<double>(rows / g.output[2] * ceil_div(g.output[2], kAmxRows), positions / kAmxRows + 1);
    tile_cycles = tiles * all_panels * (depth.steps() * (panels == 1 ? 36 : 26) + 48) + band_bytes() / kBytesPerCycle +
                  copies * all_panels * 100 + 4000;
    vnni_cycles = rows * all_panels * depth.runs * depth.run_bytes / 7 * share_in_image(g);
  }

  double band_bytes() const {
    return band.in_place ? 0 : (double(band.position_of(rows - 1)) * band.stride + band.reach) * band.planes();
  }

  void share(const PackedWeights& w) {
    const double weight_bytes = w.groups * panels * w.chunks * kChunkBytes, outputs = rows * w.groups * panels * kPanel;
    const double input_bytes = band.in_place ? rows * band.stride : band_bytes();
    threads = threads_for(tile_cycles + outputs / 4 + weight_bytes / kBytesPerCycle);
    // Threads that split the rows all read the weights. Those that split the columns all read the rows, and the next
    // layer finds most of its input in other cores' caches.
    const int64_t units = ceil_div(rows, kAmxRows);
    double least = INFINITY;
    for (int64_t across = 1; across <= std::min<int64_t>(threads, spans); ++across) {
      const int64_t down = std::min(threads / across, units);
      const double of_columns = double(ceil_div(spans, across)) / spans,
                   of_rows = double(ceil_div(units, down)) / units;
      const double bytes =
          weight_bytes * of_columns + (input_bytes + outputs * of_columns * (1 - of_columns)) * of_rows;
      if (const double cycles = tile_cycles * of_columns * of_rows + bytes / kBytesPerCycle; cycles < least)
        least = cycles, parts = across, row_parts = down;
    }
    // Short blocks keep their rows in the cache, but each copies the lines that it shares with the next.
    const double row_bytes = input_bytes / rows, halo_rows = band.reach / band.stride;
    const bool keeps_weights = weight_bytes / parts <= kKeptWeightBytes;
    const double wanted =
        keeps_weights ? std::max({double(kBlockRows), (64 << 10) / row_bytes, 4 * halo_rows}) : kMostBlockRows;
    const double fitting = std::max(kBandBytes / row_bytes, halo_rows);
    const int64_t block_rows = std::clamp<double>(std::min(wanted, fitting), 2 * kAmxRows, kMostBlockRows);
    blocks = std::min(round_up(ceil_div(rows, block_rows), row_parts), units);
    // A thread that is done can help only if the others' work comes in several tasks.
    const int64_t tasks = threads > 1 ? std::min<double>(4 * threads, tile_cycles / kTaskCycles) : 1;
    pieces = std::clamp<int64_t>(tasks / (parts * blocks), 1, spans / parts);
  }

  // Short sums keep a span's weights in the L1 cache instead, and long ones can keep nothing there.
  int sweep_spans() const {
    const int64_t bytes = depth.steps() * depth.step_bytes;
    return bytes >= 256 && bytes <= 1280 ? kMostSweepSpans : 1;
  }

  int64_t first_row(int64_t block) const {
    return std::min(rows, ceil_div(rows, kAmxRows) * block / blocks * kAmxRows);
  }
  int64_t first_span(int64_t piece) const { return spans * piece / (parts * pieces); }
  int64_t first_panel(int64_t span) const {
    return span / spans_per_group * panels + span % spans_per_group * kTilePanels;
  }
};

// The steps' offsets depend on the size of a plane, so all blocks' bands have that of the largest.
int64_t plane_bytes_of(const Plan& plan) {
  int64_t positions = 0;
  for (int64_t block = 0; !plan.band.in_place && block < plan.blocks; ++block) {
    positions = std::max(
        positions, plan.band.position_of(plan.first_row(block + 1) - 1) - plan.band.position_of(plan.first_row(block)));
  }
  return round_up((positions + kAmxRows) * plan.band.stride + plan.band.reach + kAmxBytes, kAmxBytes);
}

// The result is valid until this thread's next call.
const AmxStep* steps_of(const Plan& plan, const PackedWeights& w, int64_t plane_bytes) {
  thread_local Scratch<AmxStep> step_scratch;
  thread_local Scratch<int8_t> copy_scratch;
  const Depth& depth = plan.depth;
  const int64_t panels = plan.panels * w.groups, panel_bytes = w.chunks * kChunkBytes;
  const int64_t copy_bytes = depth.step_bytes * kPanel, copied_panel_bytes = plan.copies * copy_bytes;
  AmxStep* const steps = step_scratch.reserve(depth.steps());
  int8_t* copy = copy_scratch.reserve(panels * copied_panel_bytes);
  for (int64_t run = 0, step = 0; run < depth.runs; ++run) {
    const Extent& kernel = plan.band.g.kernel;
    const int64_t offset = plan.band.offset_of(Pixel(run * (volume(kernel) / depth.runs), kernel).at, plane_bytes);
    for (int64_t i = 0; i < depth.steps_per_run; ++i, ++step) {
      const int64_t first = run * depth.run_bytes + i * depth.step_bytes;
      steps[step] = {offset + i * depth.step_bytes, w.data + first * kPanel, panel_bytes};
      if (!plan.copies || !depth.needs_copy(step)) continue;
      for (int64_t panel = 0, count = depth.weights_of(step); panel < panels; ++panel)
        copy_weights(w.data + panel * panel_bytes, first, count, depth.step_bytes, copy + panel * copied_panel_bytes);
      steps[step].weights = copy, steps[step].panel_bytes = copied_panel_bytes, copy += copy_bytes;
    }
  }
  return steps;
}

struct Worker {
  const Activations& input;
  const PackedWeights& w;
  const Epilogue& epilogue;
  const Plan& plan;
  const int64_t plane_bytes;
  AmxProduct product;
  const BandLayout& band = plan.band;
  const Geometry& g = band.g;
  int64_t loaded_block = -1;

  void operator()(int64_t task) {
    thread_local Scratch<AmxSpan> scratch;
    const int64_t block = task / plan.pieces % plan.blocks, part = task / plan.pieces / plan.blocks;
    const int64_t piece = part * plan.pieces + task % plan.pieces,
                  end_of_part = plan.first_span((part + 1) * plan.pieces);
    const int64_t first = plan.first_span(piece), count = plan.first_span(piece + 1) - first;
    if (block != loaded_block) load(loaded_block = block);
    AmxSpan* const spans = scratch.reserve(count);
    for (int64_t index = first; index < first + count; ++index) {
      const int64_t group = index / plan.spans_per_group, column = index % plan.spans_per_group * kTileColumns;
      AmxSpan& span = spans[index - first] = {group * (g.channels / w.groups), plan.first_panel(index),
                                              group * w.outputs_per_group + column,
                                              int(std::min<int64_t>(kTileColumns, w.outputs_per_group - column))};
      if (const int64_t later = index + product.sweep_spans; later < end_of_part) {
        const int64_t panel_bytes = w.chunks * kChunkBytes, next = plan.first_panel(later);
        span.next = w.data + next * panel_bytes, span.next_bytes = (plan.first_panel(later + 1) - next) * panel_bytes;
      } else if (index + 1 == end_of_part &&
                 (block + 1) % ceil_div(plan.blocks, plan.row_parts)) {  // or the next block is another thread's
        const double share = double(row_start(g, g.batch, 0, 0)) / plan.rows;
        const int64_t begin = plan.first_row(block + 1) * share, end = plan.first_row(block + 2) * share;
        span.next = input.data + begin, span.next_bytes = end - begin;
      }
    }
    microkernels().amx->multiply(product, spans, count, epilogue);
  }

  void load(int64_t block) {
    thread_local Scratch<const uint8_t*> tile_scratch;
    thread_local Scratch<int32_t> output_scratch;
    thread_local Scratch<uint8_t> band_scratch;
    const int64_t first = plan.first_row(block), count = plan.first_row(block + 1) - first;
    const int64_t most_tiles = band.in_place ? ceil_div(count, kAmxRows) : count;
    const uint8_t** const tiles = tile_scratch.reserve(most_tiles);
    int32_t* const outputs = output_scratch.reserve(most_tiles * kAmxRows);
    product.tiles = tiles, product.outputs = outputs, product.first_output = first;
    product.qparams = input.per_image ? qparams_of(first, count) : nullptr;
    if (band.in_place) {
      product.tile_count = most_tiles;
      for (int32_t r = 0; r < most_tiles * kAmxRows; ++r) outputs[r] = r < count ? r : -1;
      // Tiles that would pass the input's end read a copy.
      const int64_t tile_bytes = kAmxRows * band.stride, left = (plan.rows - first) * band.stride;
      const int64_t excess = plan.depth.steps() * plan.depth.step_bytes - plan.depth.run_bytes;
      const int64_t safe = std::clamp<int64_t>((left - excess) / tile_bytes, 0, most_tiles);
      const uint8_t* const start = input.data + first * band.stride;
      for (int64_t i = 0; i < safe; ++i) tiles[i] = start + i * tile_bytes;
      if (safe == most_tiles) return;
      uint8_t* const copy = band_scratch.reserve((most_tiles - safe) * tile_bytes + excess);
      std::memcpy(copy, start + safe * tile_bytes, count * band.stride - safe * tile_bytes);
      for (int64_t i = safe; i < most_tiles; ++i) tiles[i] = copy + (i - safe) * tile_bytes;
      return;
    }
    uint8_t* const planes = band_scratch.reserve(band.planes() * plane_bytes);
    const int64_t origin = band.position_of(first);
    band.fill(input, origin, band.position_of(first + count - 1), planes, plane_bytes);
    // Each tile starts at the first pixel that those before it do not reach.
    int64_t tile = -1, start = -kAmxRows;
    Pixel pixel(first, g.output);
    for (int32_t done = 0; done < count; pixel.advance(g.output)) {
      const int64_t line = (pixel.image * g.output[0] + pixel.at[0]) * band.height + pixel.at[1];
      const int64_t position = line * band.width + pixel.at[2] - origin;
      if (position >= start + kAmxRows) {
        start = position, tiles[++tile] = planes + start * band.stride;
        std::fill_n(outputs + tile * kAmxRows, kAmxRows, -1);
      }
      const int run = std::min({count - done, g.output[2] - pixel.at[2], start + kAmxRows - position});
      std::iota(outputs + tile * kAmxRows + position - start, outputs + tile * kAmxRows + position - start + run, done);
      done += run, pixel.at[2] += run - 1;
    }
    product.tile_count = tile + 1;
  }

  const RowQParams* qparams_of(int64_t first, int64_t count) const {
    thread_local Scratch<RowQParams> scratch;
    const int64_t pixels = volume(g.output);
    if (pixels == 1) return input.per_image + first;
    RowQParams* const each = scratch.reserve(count);
    for (int64_t r = 0; r < count; ++r) each[r] = input.per_image[(first + r) / pixels];
    return each;
  }
};

}  // namespace

bool amx_convolution(const Activations& input, const Geometry& g, const PackedWeights& w, const Epilogue& epilogue) {
  const AmxKernels* const amx = microkernels().amx;
  if (!amx || g.batch * volume(g.output) < kFewestRows || w.chunks * kChunk > kMostAmxDepth) return false;
  Plan plan(input, g, w);
  if (plan.tile_cycles > plan.vnni_cycles && !amx->is_emulated) return false;
  plan.share(w);
  const int64_t plane_bytes = plane_bytes_of(plan);
  const AmxProduct product{.stride = plan.band.stride,
                           .zero_point = input.zero_point,
                           .steps = steps_of(plan, w, plane_bytes),
                           .step_count = plan.depth.steps(),
                           .step_bytes = plan.depth.step_bytes,
                           .weight_sums = w.channels.weight_sums,
                           .scales = w.channels.scales,
                           .bias = w.channels.bias,
                           .sweep_spans = plan.sweep_spans()};
  run_tasks(plan.parts * plan.blocks * plan.pieces, std::min<int64_t>(plan.threads, plan.parts * plan.row_parts),
            Worker{input, w, epilogue, plan, plane_bytes, product});
  return true;
}

}  // namespace pq
