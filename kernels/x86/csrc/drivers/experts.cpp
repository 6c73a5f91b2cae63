// Multiplies each row by one matrix of a stack, and reads only the matrices that have rows.
#include <cmath>
#include <numeric>

#include "drivers.h"

namespace pq {
namespace {

// `multiply(rows, first panel, outputs from there on, epilogue)` runs a linear layer.
template <class Multiply>
void by_expert(const FloatRows& input, const Routes& routes, float* output, Multiply multiply) {
  thread_local Scratch<int64_t> order_scratch;
  thread_local Scratch<float> input_scratch, output_scratch;
  const Indices& experts = routes.experts;
  const int64_t size = input.size, outputs = routes.outputs;
  int64_t *const order = order_scratch.reserve(input.count), *const last = order + input.count;
  std::iota(order, last, 0);
  std::sort(order, last, [&](int64_t a, int64_t b) { return std::pair(experts[a], a) < std::pair(experts[b], b); });
  for (int64_t *rows = order, *end; rows != last; rows = end) {
    const int64_t expert = experts[*rows];
    end = std::find_if(rows, last, [&](int64_t row) { return experts[row] != expert; });
    const int64_t count = end - rows;
    if (expert < 0 || expert >= routes.count) {
      for (int64_t i = 0; i < count; ++i) std::fill_n(output + rows[i] * outputs, outputs, 0.f);
      continue;
    }
    const int64_t skipped = expert * outputs % kPanel, width = skipped + outputs;  // it may begin within a panel
    float *const gathered = input_scratch.reserve(count * size), *const results = output_scratch.reserve(count * width);
    run_tasks(count, threads_for(count * size),
              [&](int64_t i) { std::copy_n(input.row(rows[i]), size, gathered + i * size); });
    multiply(FloatRows{{gathered, size}, count, size}, expert * outputs / kPanel, width,
             Epilogue{{results, width}, {}, Activation::kNone, 0, -INFINITY, INFINITY});
    run_tasks(count, threads_for(count * outputs / 2),
              [&](int64_t i) { std::copy_n(results + i * width + skipped, outputs, output + rows[i] * outputs); });
  }
}

}  // namespace

void experts(const FloatRows& input, const Routes& routes, bool quantize_input, const GroupedWeights& w,
             float* output) {
  by_expert(input, routes, output,
            [&](const FloatRows& rows, int64_t panel, int64_t outputs, const Epilogue& epilogue) {
              const int64_t first = panel * kPanel;
              grouped_linear(rows, quantize_input,
                             {w.panel_at(panel), w.scales + first, w.bias + first, w.inputs, outputs}, epilogue);
            });
}

void experts(const FloatRows& input, const Routes& routes, const PackedWeights& w, float* output) {
  by_expert(
      input, routes, output, [&](const FloatRows& rows, int64_t panel, int64_t outputs, const Epilogue& epilogue) {
        const int64_t first = panel * kPanel, chunk = panel * w.chunks;
        const Channels channels{w.channels.weight_sums + first, w.channels.scales + first, w.channels.bias + first};
        convolution(quantize_rows(rows), {.batch = rows.count, .channels = rows.size},
                    {w.data + chunk * kChunkBytes, w.limits + chunk, channels, 1, outputs, w.chunks}, epilogue);
      });
}

}  // namespace pq
