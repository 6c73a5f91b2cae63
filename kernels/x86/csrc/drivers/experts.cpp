// Multiplies each row by one matrix of a stack, and reads only the matrices that have rows.
#include <cmath>
#include <numeric>

#include "drivers.h"

namespace pq {
namespace {

// `multiply(rows, first panel, outputs from there on, epilogue)` runs a linear layer. The results are valid until this
// thread's next call.
template <class Multiply>
Matrix products(const FloatRows& rows, int64_t matrix, int64_t outputs, Multiply multiply) {
  thread_local Scratch<float> scratch;
  const int64_t skipped = matrix * outputs % kPanel, width = skipped + outputs;  // it may begin within a panel
  const Matrix results{scratch.reserve(rows.count * width), width};
  multiply(rows, matrix * outputs / kPanel, width, Epilogue{results, {}, Activation::kNone, 0, -INFINITY, INFINITY});
  return advanced(results, skipped);
}

// The matrices of a batch are mostly small, so each thread takes whole ones, if there are enough.
template <class Multiply>
void in_turn(const FloatRows& input, const Routes& routes, float* output, Multiply multiply) {
  constexpr int64_t kRowsAtOnce = 192;
  const int64_t count = routes.count, outputs = routes.outputs, rows = input.count / count;
  const int64_t bands = ceil_div(rows, kRowsAtOnce);
  const int threads = threads_for(input.count * (input.size + kPanel) * (outputs + kPanel) / 32);
  const bool are_enough = count * bands >= threads;
  run_tasks(count * bands, are_enough ? threads : 1, [&](int64_t task) {
    std::optional<Alone> alone;
    if (are_enough) alone.emplace();
    const int64_t matrix = task / bands, first = rows * (task % bands) / bands, row = first * count + matrix;
    FloatRows own{from_row(input.values, row), rows * (task % bands + 1) / bands - first, input.size};
    own.values.stride *= count;
    const Matrix results = products(own, matrix, outputs, multiply);
    microkernels().copy_runs({static_cast<uint8_t*>(results.data), 4 * results.stride,
                              reinterpret_cast<uint8_t*>(output + row * outputs), 4 * count * outputs, own.count,
                              4 * outputs});
  });
}

template <class Multiply>
void by_expert(const FloatRows& input, const Routes& routes, float* output, Multiply multiply) {
  if (!routes.experts) return in_turn(input, routes, output, multiply);
  thread_local Scratch<int64_t> order_scratch;
  thread_local Scratch<float> input_scratch;
  const Indices& experts = *routes.experts;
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
    float* const gathered = input_scratch.reserve(count * size);
    run_tasks(count, threads_for(count * size),
              [&](int64_t i) { std::copy_n(input.row(rows[i]), size, gathered + i * size); });
    const Matrix results = products({{gathered, size}, count, size}, expert, outputs, multiply);
    run_tasks(count, threads_for(count * outputs / 2), [&](int64_t i) {
      std::copy_n(static_cast<const float*>(from_row(results, i).data), outputs, output + rows[i] * outputs);
    });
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
