// Shares a matrix's panels among threads when rows are so few that memory is the limit.
#pragma once

#include "runtime.h"

namespace pq {

constexpr int64_t kMostRowsToStream = 2;

// One panel from each of kStreams parts of a matrix. Those past `count` repeat the first.
struct Streams {
  int64_t panels[kStreams];
  int count = 0;

  // Fetches 32-bit values that there are for each output: those of these panels, and of the ones that come next.
  void prefetch(std::initializer_list<const void*> per_output) const {
    for (const void* values : per_output) {
      for (int64_t panel : panels) {
        for (int ahead : {0, 1}) __builtin_prefetch(static_cast<const int32_t*>(values) + (panel + ahead) * kPanel);
      }
    }
    asm volatile("");  // GCC deletes the calls of a function that only prefetches
  }
};

// Calls `body(streams)` until it has seen each panel. A thread's successive calls continue each stream.
template <class Body>
void run_streams(int64_t panels, int threads, Body body) {
  const int64_t part = ceil_div(panels, kStreams);
  run_tasks(part, threads, [&](int64_t first) {
    Streams streams;
    std::fill_n(streams.panels, kStreams, first);
    for (int64_t panel = first; panel < panels; panel += part) streams.panels[streams.count++] = panel;
    body(streams);
  });
}

}  // namespace pq
