// Nearest and bilinear resizing of channels-last images, with torch's coordinates.
#include <cmath>
#include <utility>

#include "pixel.h"

namespace pq {
namespace {

constexpr int64_t kTaskBytes = 64 << 10;

std::vector<Blend> sources_along(const Resizing& resizing, int axis) {
  const int64_t input = resizing.geometry.input[axis], output = resizing.geometry.output[axis];
  const float step = resizing.steps[axis];
  std::vector<Blend> sources(output);
  for (int64_t i = 0; i < output; ++i) {
    float at = i;
    switch (resizing.mode) {
      case Interpolation::kNearest:
        at = input == output ? i : output == 2 * input ? i / 2 : step * i;
        break;
      case Interpolation::kNearestExact:
        at = step * (i + 0.5);
        break;
      case Interpolation::kBilinear:
        at = input == output ? i : std::max(0.f, std::fma(step, i + 0.5f, -0.5f));
        break;
      case Interpolation::kBilinearAtCorners:
        at = output > 1 ? float(input - 1) / (output - 1) * i : 0;
    }
    const int32_t first = std::min<int64_t>(at, input - 1);
    sources[i] = {first, first + (first < input - 1 && input != output), std::min(at - first, 1.f)};
  }
  return sources;
}

// Calls `body(first line, end line)` for bands of the lines of all images. Each thread has a copy of `body`.
template <class Body>
void for_each_band(const Geometry& g, int64_t line_bytes, Body body) {
  const int64_t lines = g.batch * g.output[1], band = ceil_div(kTaskBytes, line_bytes);
  run_tasks(ceil_div(lines, band), threads_for(lines * line_bytes / 8),
            [=](int64_t task) mutable { body(task * band, std::min(lines, (task + 1) * band)); });
}

// The two stretched lines of the input that were used last.
class StretchedLines {
 public:
  StretchedLines(const Matrix& input, const Geometry& g, const Blend* columns)
      : input_(input), g_(g), columns_(columns) {}

  // Keeps the line `kept`.
  const float* line(int64_t index, int64_t kept) {
    thread_local Scratch<float> scratch;
    const int64_t stride = round_up(g_.output[2] * g_.channels, kPanel) + kPanel;
    const int slot = held_[0] == index ? 0 : held_[1] == index ? 1 : held_[0] == kept;
    float* const stretched = scratch.reserve(2 * stride) + slot * stride;
    if (std::exchange(held_[slot], index) != index) {
      Matrix source = input_;
      source.data = static_cast<char*>(input_.data) + index * g_.input[2] * g_.channels * element_bytes(input_);
      microkernels().stretch_line(source, columns_, g_.output[2], stretched);
    }
    return stretched;
  }

 private:
  const Matrix& input_;
  const Geometry& g_;
  const Blend* columns_;
  int64_t held_[2] = {-1, -1};
};

}  // namespace

void resize_to_nearest(const Matrix& input, const Resizing& resizing, void* output) {
  const Geometry& g = resizing.geometry;
  const int64_t pixel_bytes = g.channels * element_bytes(input), line_bytes = g.output[2] * pixel_bytes;
  const std::vector<Blend> rows = sources_along(resizing, 1);
  std::vector<int64_t> offsets;
  for (const Blend& column : sources_along(resizing, 2)) offsets.push_back(column.first * pixel_bytes);
  for_each_band(g, line_bytes, [&](int64_t begin, int64_t end) {
    for (int64_t line = begin, before = -1; line < end; ++line) {
      const int64_t source = line / g.output[1] * g.input[1] + rows[line % g.output[1]].first;
      uint8_t* const target = static_cast<uint8_t*>(output) + line * line_bytes;
      const uint8_t* const pixels = static_cast<const uint8_t*>(input.data) + source * g.input[2] * pixel_bytes;
      microkernels().copy_runs(std::exchange(before, source) == source
                                   ? Runs{target - line_bytes, 0, target, 0, 1, line_bytes}
                                   : Runs{pixels, 0, target, pixel_bytes, g.output[2], pixel_bytes, offsets.data()});
    }
  });
}

void resize_bilinearly(const Matrix& input, const Resizing& resizing, const Epilogue& epilogue) {
  constexpr int64_t kPiece = 2048;
  const Geometry& g = resizing.geometry;
  const Microkernels& micro = microkernels();
  const int64_t size = g.output[2] * g.channels;
  const std::vector<Blend> rows = sources_along(resizing, 1), columns = sources_along(resizing, 2);
  const bool is_plain = only_stores_floats(epilogue);
  for_each_band(g, 4 * size, [&, lines = StretchedLines(input, g, columns.data())](int64_t begin, int64_t end) mutable {
    for (int64_t line = begin; line < end; ++line) {
      const Blend row = rows[line % g.output[1]];
      const int64_t top = line / g.output[1] * g.input[1];
      const float* const first = lines.line(top + row.first, top + row.second);
      const float* const second = lines.line(top + row.second, top + row.first);
      if (is_plain) {
        micro.blend_lines(first, second, row.weight, size, static_cast<float*>(epilogue.output.data) + line * size);
        continue;
      }
      for (int64_t at = 0; at < size; at += kPiece) {
        alignas(64) float blended[kPiece];
        const int64_t count = std::min(kPiece, size - at);
        micro.blend_lines(first + at, second + at, row.weight, count, blended);
        micro.pointwise({blended}, advanced(epilogue, line * size + at), 0, count);
      }
    }
  });
}

}  // namespace pq
