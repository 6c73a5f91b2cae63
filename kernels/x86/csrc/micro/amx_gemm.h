// uint8 rows times packed int8 panels on AMX tiles. Sixteen steps of a panel are a tile of weights as they lie.
//
// A strip is 32 rows by 64 columns, in two passes of 2x2 tiles. The L2 cache can feed the tiles one operand but not
// both, so the rows stay in the L1 cache while a sweep of several spans passes. Between the steps run the epilogue of
// the strip before and the fetches for the next sweep.
#pragma once

#include <new>

#include "amx_finishers.h"

namespace pq {
namespace {

constexpr int64_t kMostFetches = 16;  // lines in a step, which is more than the L3 cache delivers

// Tiles are not renamed, so each is loaded as soon as its last product has been issued, and as late as it is needed.
PQ_INLINE void multiply_step(const uint8_t* upper, const uint8_t* lower, int64_t stride, const int8_t* left,
                             const int8_t* right, bool has_lower, bool has_right) {
  load_tile<6, true>(left, kStepBytes), load_tile<4>(upper, stride), multiply_tiles<0, 4, 6>();
  if (has_lower) load_tile<5>(lower, stride), multiply_tiles<2, 5, 6>();
  if (has_right) load_tile<7, true>(right, kStepBytes), multiply_tiles<1, 4, 7>();
  if (has_lower & has_right) multiply_tiles<3, 5, 7>();
}

// Memory to fetch, a few lines in each step.
struct Fetches {
  const char *line, *end;
  int64_t bytes_at_once;
};

// Multiplies one strip, and finishes the one before.
template <class Finisher>
__attribute__((noinline)) void multiply_strip(const AmxProduct& p, const uint8_t* const* tiles, const AmxSpan& span,
                                              const Strip& strip, const Strip& previous, const Finisher& its_finisher,
                                              Fetches& fetches) {
  constexpr int64_t kSumsStride = sizeof *strip.sums;
  const Finisher finisher = its_finisher;  // a copy stays in registers
  const bool has_lower = strip.rows > kAmxRows;
  const uint8_t *const upper = tiles[0] + span.offset, *const lower = tiles[has_lower] + span.offset;
  const int panels = (span.columns + kPanel - 1) / kPanel, steps = (panels + 1) / 2 * p.step_count;
  const int unit = finisher.row_unit(), rows_at_once = ((kStripRows - 1) / steps + unit) & -unit;
  const char* line = fetches.line;
  for (int panel = 0, finished = 0; panel < panels; panel += 2) {
    const bool has_right = panel + 1 < panels;
    const auto finish_some = [&]() PQ_INLINED {
      if (const int first = finished; first < previous.rows)
        finisher.finish(previous, first, finished = min(first + rows_at_once, previous.rows), strip);
    };
    zero_tile<0>(), zero_tile<2>(), zero_tile<1>(), zero_tile<3>();
    const AmxStep* step = p.steps;
    for (int later = p.step_count - 1;; --later, ++step, finish_some()) {
      const int8_t* const left = step->weights + (span.panel + panel) * step->panel_bytes;
      const auto multiply = [&](auto... present) PQ_INLINED {
        multiply_step(upper + step->offset, lower + step->offset, p.stride, left, left + step->panel_bytes, present...);
      };
      __builtin_expect(has_lower & has_right, true) ? multiply(true, true) : multiply(has_lower, has_right);
      for (const char* const until = min(fetches.end, line + fetches.bytes_at_once); line < until; line += 64) {
        __builtin_prefetch(line, 0, 2);
        asm("" : "+r"(line));  // or the compiler works out its last value in every step
      }
      if (later == 0) break;
    }
    int32_t* const sums = strip.sums[0] + panel * kPanel;
    store_tile<0>(sums, kSumsStride);
    if (has_lower) store_tile<2>(sums + kAmxRows * kTileColumns, kSumsStride);
    if (has_right) store_tile<1>(sums + kPanel, kSumsStride);
    if (has_lower & has_right) store_tile<3>(sums + kAmxRows * kTileColumns + kPanel, kSumsStride);
    finish_some();  // while the last products and the stores complete
  }
  fetches.line = line;
}

template <class Finisher>
void multiply_sweeps(const AmxProduct& p, const AmxSpan* spans, int64_t count, const Epilogue& epilogue) {
  alignas(64) int32_t sums[2][kStripRows][kTileColumns];
  alignas(Finisher) char memory[2][kMostSweepSpans][sizeof(Finisher)];
  const Finisher *finishers[kMostSweepSpans], *finisher = nullptr;
  Fetches fetches[kMostSweepSpans];
  Strip previous{};
  const int64_t sweeps = (count + p.sweep_spans - 1) / p.sweep_spans;
  for (int64_t sweep = 0, turn = 0; sweep < sweeps; ++sweep) {
    const int width = count * (sweep + 1) / sweeps - count * sweep / sweeps;
    for (int i = 0; i < width; ++i) {
      const AmxSpan& span = spans[i];
      const char* const next = static_cast<const char*>(span.next);
      const int64_t steps = (p.tile_count + 1) / 2 * (span.columns > 2 * kPanel ? 2 : 1) * p.step_count;
      fetches[i] = {next, next + span.next_bytes, 64 * min(kMostFetches, span.next_bytes / 64 / steps + 1)};
      finishers[i] = new (memory[sweep % 2][i]) Finisher(p, span, epilogue);
    }
    if (sweep == 0) finisher = finishers[0];
    for (int64_t tile = 0; tile < p.tile_count; tile += 2) {
      const int rows = tile + 1 < p.tile_count ? kStripRows : kAmxRows;
      for (int i = 0; i < width; ++i, turn ^= 1) {
        const Strip strip{sums[turn], p.outputs + tile * kAmxRows, rows, spans[i].column};
        multiply_strip(p, p.tiles + tile, spans[i], strip, previous, *finisher, fetches[i]);
        previous = strip, finisher = finishers[i];
      }
    }
    spans += width;
  }
  if (finisher) finisher->finish(previous, 0, previous.rows, {});
}

void multiply_on_tiles(const AmxProduct& p, const AmxSpan* spans, int64_t count, const Epilogue& epilogue) {
  const ConfiguredTiles configured(kAmxRows, p.step_bytes);
  with_finisher(p, epilogue, [&]<class Finisher>(std::type_identity<Finisher>) {
    multiply_sweeps<Finisher>(p, spans, count, epilogue);
  });
}

}  // namespace
}  // namespace pq
