// Shares a matrix's panels among threads when rows are so few that memory is the limit.
#pragma once

#include "runtime.h"

namespace pq {

constexpr int64_t kMostRowsToStream = 2;

constexpr int64_t kSpanPanels = 64, kSpanColumns = kSpanPanels * kPanel;

// Adjacent panels. A task multiplies them as kStreams parts, and only then finishes its outputs, in their order.
struct Span {
  int64_t first, count;

  // Calls `body(panels)` with one panel of each part, until it has seen all. The last part may repeat one.
  // Meanwhile it fetches the 32-bit values that there are for each output.
  template <class Body>
  void stream(std::initializer_list<const void*> per_output, Body body) const {
    const int64_t part = ceil_div(count, kStreams);
    for (int64_t round = 0; round < part; ++round) {
      int64_t panels[kStreams];
      for (int i = 0; i < kStreams; ++i) {
        panels[i] = first + std::min(i * part + round, count - 1);
        for (const void* values : per_output)
          __builtin_prefetch(static_cast<const int32_t*>(values) + panels[i] * kPanel, 0, 2);
      }
      body(panels);
    }
  }

  // Calls `body(column, columns)` for each tile of a matrix with so many outputs.
  template <class Body>
  void for_each_tile(int64_t outputs, Body body) const {
    const int64_t end = std::min(outputs, (first + count) * kPanel);
    for (int64_t column = first * kPanel; column < end; column += kTileColumns)
      body(column, int(std::min<int64_t>(kTileColumns, end - column)));
  }
};

template <class Body>
void run_spans(int64_t panels, int threads, Body body) {
  const int64_t spans = std::min(panels, round_up(ceil_div(panels, kSpanPanels), threads));
  run_tasks(spans, threads,
            [&](int64_t i) { body(Span{panels * i / spans, panels * (i + 1) / spans - panels * i / spans}); });
}

}  // namespace pq
