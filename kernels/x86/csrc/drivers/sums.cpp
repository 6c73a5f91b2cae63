// Sums, means and norms of floats. The order of the terms does not depend on the number of threads.
#include "drivers.h"

namespace pq {

void reduce(const float* input, int64_t matrices, int64_t rows, int64_t columns, Reduction reduction, float* output) {
  constexpr int64_t kTaskValues = 8192;
  const Microkernels& micro = microkernels();
  const bool squares = reduction == Reduction::kNorm;
  const int threads = threads_for(matrices * rows * columns / 2);
  // Short sums lose little in float. Those of a matrix's bands are then summed in the same way.
  const int64_t band = columns == 1 ? 2048 : 64, stride = columns == 1 ? 1 : round_up(columns, kPanel);
  const int64_t at_once = ceil_div(kTaskValues, std::min(band, rows) * columns);
  std::vector<float> partial;
  for (int64_t left = rows; true; left = ceil_div(left, band)) {
    const int64_t bands = ceil_div(left, band), count = matrices * bands;
    std::vector<float> sums(bands > 1 ? count * columns : 0);
    run_tasks(ceil_div(count, at_once), left == rows ? threads : 1, [&](int64_t task) {
      thread_local Scratch<float> scratch;
      float* const own = scratch.reserve(stride);
      for (int64_t i = task * at_once; i < std::min(count, (task + 1) * at_once); ++i) {
        const int64_t first = bands > 1 ? i % bands * band : 0, matrix = bands > 1 ? i / bands : i;
        micro.sum_columns(input + (matrix * left + first) * columns, std::min(band, left - first), columns,
                          squares && left == rows, own);
        float* const target = (bands > 1 ? sums.data() : output) + i * columns;
        for (int64_t c = 0; c < columns; ++c) {
          const bool is_plain = bands > 1 || reduction == Reduction::kSum;
          target[c] = is_plain ? own[c] : squares ? std::sqrt(own[c]) : own[c] / rows;
        }
      }
    });
    if (bands == 1) return;
    input = (partial = std::move(sums)).data();
  }
}

}  // namespace pq
