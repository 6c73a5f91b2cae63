// Layers with 16-bit inputs that word_gemm leaves, as two with 8-bit ones. The second adds its result to the first's.
//
// A large layer runs in bands of its output's lines, each on one thread, so that both bytes of the input and the first
// result stay in the L2 cache.
#include <cfloat>
#include <cmath>
#include <utility>

#include "drivers.h"
#include "range.h"

namespace pq {
namespace {

struct Problem {
  const FloatRows& input;
  const WordQParams& parameters;
  const WordLayer& layer;
  const Channels low, high;

  void quantize(int64_t first, int64_t count, uint8_t* highs, uint8_t* lows) const {
    const int64_t size = input.size, run = round_up(ceil_div(4096, size), kRowsAtOnce);
    run_tasks(ceil_div(count, run), threads_for(count * size / 2), [&](int64_t task) {
      const int64_t begin = task * run, some = std::min(run, count - begin);
      const Dwords rows = input.rows(first + begin, some);
      const int64_t at_once = rows.stride == size ? some : 1;
      for (int64_t r = 0, at = begin * size; r < some; r += at_once, at += size) {
        microkernels().quantize_words(static_cast<const float*>(rows.data) + r * rows.stride, at_once * size,
                                      parameters, highs + at, lows + at);
      }
    });
  }

  void run(int64_t first_pixel, const Geometry& g, const Epilogue& epilogue) const {
    thread_local Scratch<uint8_t> bytes;
    thread_local Scratch<float> floats;
    const int64_t pixels = g.batch * volume(g.input), plane = round_up(pixels * g.channels, 64) + 64;
    uint8_t* const highs = bytes.reserve(2 * plane);
    quantize(first_pixel, pixels, highs, highs + plane);
    Matrix sums = epilogue.output;
    if (sums.quantized) sums = {floats.reserve(g.batch * volume(g.output) * sums.stride), sums.stride};
    layer.run({highs + plane, parameters.zero_point & 255, nullptr}, g, low,
              {sums, epilogue.residual, Activation::kNone, 0, -INFINITY, INFINITY});
    Epilogue adding = epilogue;
    adding.residual = sums;
    layer.run({highs, parameters.zero_point >> 8, nullptr}, g, high, adding);
  }
};

// The lines [first, end) of one image's output, and the lines of its input that they read, from `top` on.
Geometry band_of(Geometry g, int64_t first, int64_t end, int64_t& top) {
  const int64_t start = first * g.stride[1] - g.padding[1];
  const int64_t stop = (end - 1) * g.stride[1] - g.padding[1] + (g.kernel[1] - 1) * g.dilation[1] + 1;
  top = std::max<int64_t>(start, 0);
  g.batch = 1, g.padding[1] = top - start, g.input[1] = std::min(stop, g.input[1]) - top, g.output[1] = end - first;
  return g;
}

// Gives each image the scale at which its largest value takes the last code.
void multiply_by_image(const FloatRows& input, WordQParams parameters, Geometry g, WordLayer layer,
                       const Epilogue& epilogue) {
  const int64_t images = std::exchange(g.batch, 1), pixels = volume(g.input);
  const float* const weight_scales = layer.channels.scales;
  std::vector<float> scales(layer.padded_outputs);
  layer.channels.scales = scales.data();
  for (int64_t image = 0; image < images; ++image) {
    const FloatRows own{from_row(input.values, image * pixels), pixels, input.size};
    const Range range = range_of(own.row(0), pixels * input.size);
    const float scale = std::max(-range.low, range.high) / (parameters.max - parameters.zero_point);
    parameters.scale = std::max(scale, FLT_MIN);  // a NaN stays, and reaches the outputs through their scales
    for (size_t i = 0; i < scales.size(); ++i) scales[i] = weight_scales[i] * parameters.scale;
    multiply_words(own, parameters, g, layer, from_row(epilogue, image * volume(g.output)));
  }
}

}  // namespace

void multiply_words(const FloatRows& input, const WordQParams& parameters, const Geometry& given,
                    const WordLayer& layer, const Epilogue& epilogue) {
  if (parameters.scale == 0) return multiply_by_image(input, parameters, given, layer, epilogue);
  const auto takes_winograd = [&](const Geometry& g) {
    return layer.tries_winograd && suits_winograd(g, *layer.matrix);
  };
  if (auto matrix = layer.matrix; matrix && !takes_winograd(given)) {
    matrix->channels = layer.channels;
    if (word_gemm(input, parameters, given, *matrix, epilogue)) return;
  }
  thread_local Scratch<float> scratch;
  const int64_t outputs = layer.padded_outputs;
  float *const high_scales = scratch.reserve(2 * outputs), *const zeros = high_scales + outputs;
  for (int64_t i = 0; i < outputs; ++i) high_scales[i] = 256 * layer.channels.scales[i], zeros[i] = 0;
  const Problem problem{input,
                        parameters,
                        layer,
                        {layer.channels.weight_sums, layer.channels.scales, zeros},
                        {layer.channels.weight_sums, high_scales, layer.channels.bias}};

  Geometry g = given;
  const bool is_pointwise = g.is_pointwise();
  if (is_pointwise) g = {1, g.channels, {1, input.count, 1}, {1, input.count, 1}};  // each row is a line
  // A line has its floats, those of any residual, and two bytes of its share of the input.
  const int64_t line_bytes =
      g.output[2] * (outputs * (epilogue.residual.data ? 8 : 4) + 2 * g.channels * volume(g.stride));
  const int64_t unit = is_pointwise ? 48 : 4;  // whole runs of rows, or Winograd's patches
  const int64_t room = l2_cache_bytes() * 5 / 8 - layer.weight_bytes;
  const int64_t most = room / line_bytes / unit * unit, lines = g.output[1];
  const int threads = threads_for(g.batch * lines * g.output[2] * layer.weight_bytes / 32);
  const bool is_flat = g.input[0] == 1 && g.output[0] == 1;
  const int64_t last_start = (lines - 1) * g.stride[1] - g.padding[1];
  const bool all_read_input = g.padding[1] <= (g.kernel[1] - 1) * g.dilation[1] && last_start < g.input[1];
  if (!is_flat || !all_read_input || most <= 0 || g.batch * lines < (is_pointwise ? unit * threads : most * threads))
    return problem.run(0, given, epilogue);

  const int64_t step = is_pointwise ? kPanel : unit, steps = ceil_div(lines, step);
  const int64_t bands = std::min(steps, round_up(ceil_div(lines, most), ceil_div(threads, g.batch)));
  if (int64_t top; takes_winograd(g) && !takes_winograd(band_of(g, 0, steps / bands * step, top)))
    return problem.run(0, given, epilogue);  // a band would have too few patches
  run_tasks(g.batch * bands, threads, [&](int64_t task) {
    const Alone alone;
    const int64_t image = task / bands, band = task % bands;
    const int64_t first = steps * band / bands * step, end = std::min(lines, steps * (band + 1) / bands * step);
    int64_t top = first;
    const Geometry part = is_pointwise ? Geometry{end - first, g.channels} : band_of(g, first, end, top);
    problem.run((image * g.input[1] + top) * g.input[2], part,
                from_row(epilogue, (image * lines + first) * g.output[2]));
  });
}

}  // namespace pq
