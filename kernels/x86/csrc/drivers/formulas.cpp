// A formula of elementwise operations. Each runs over a block of values, which stays in the L1 cache for the next.
#include "drivers.h"

namespace pq {
namespace {

constexpr int64_t kBlockValues = 512, kBlocksPerTask = 16;

// Joins the axes along which all inputs run on evenly, and leaves at least two.
Formula with_fewest_axes(const Formula& given) {
  Formula joined = given;
  joined.shape = {1, 1};
  for (Formula::Input& input : joined.inputs) input.strides = {0, 0};
  for (size_t axis = 0; axis < given.shape.size(); ++axis) {
    const int64_t size = given.shape[axis];
    if (size == 1) continue;
    bool runs_on = true;
    for (size_t i = 0; i < given.inputs.size(); ++i)
      runs_on &= joined.shape.back() == 1 || joined.inputs[i].strides.back() == size * given.inputs[i].strides[axis];
    runs_on ? joined.shape.back() *= size : joined.shape.emplace_back(size);
    for (size_t i = 0; i < given.inputs.size(); ++i) {
      std::vector<int64_t>& strides = joined.inputs[i].strides;
      (runs_on ? strides.back() : strides.emplace_back()) = given.inputs[i].strides[axis];
    }
  }
  return joined;
}

// Several whole rows along the last axis, or a part of one.
struct Block {
  int64_t row, rows, column, columns;
};

// Copies rows that lie evenly along the last axis but one.
void gather(const Formula::Input& input, int64_t start, int64_t rows, int64_t columns, float* target) {
  const int64_t step = input.strides.back(), stride = input.strides.end()[-2];
  const float* const floats = static_cast<const float*>(input.data);
  if (step == 1 && !input.is_mask) {
    return microkernels().copy_runs({reinterpret_cast<const uint8_t*>(floats + start), 4 * stride,
                                     reinterpret_cast<uint8_t*>(target), 4 * columns, rows, 4 * columns});
  }
  for (int64_t r = 0; r < rows; ++r, start += stride, target += columns) {
    const uint8_t* const __restrict mask = static_cast<const uint8_t*>(input.data) + start;
    if (step == 0)
      std::fill_n(target, columns, input.is_mask ? *mask : floats[start]);
    else if (input.is_mask && step == 1)
      std::copy_n(mask, columns, target);
    else
      for (int64_t c = 0; c < columns; ++c) target[c] = input.is_mask ? mask[c * step] : floats[start + c * step];
  }
}

// Returns an input's values without gaps: where they lie, or else in `spare`.
const float* values_of(const Formula::Input& input, const std::vector<int64_t>& shape, const Block& block,
                       float* spare) {
  const int64_t height = shape.end()[-2];
  for (int64_t done = 0, rows; done < block.rows; done += rows) {
    int64_t index = block.row + done, start = block.column * input.strides.back();
    rows = std::min(block.rows - done, height - index % height);
    for (size_t axis = shape.size() - 1; index > 0; index /= shape[axis])
      --axis, start += index % shape[axis] * input.strides[axis];
    const bool has_no_gaps = input.strides.back() == 1 && (rows == 1 || input.strides.end()[-2] == block.columns);
    if (rows == block.rows && has_no_gaps && !input.is_mask) return static_cast<const float*>(input.data) + start;
    gather(input, start, rows, block.columns, spare + done * block.columns);
  }
  return spare;
}

// Belongs to one thread, whose scratch memory has a block for each of the formula's values.
class Evaluator {
 public:
  Evaluator(const Formula& formula, const Epilogue& epilogue) : formula_(formula), epilogue_(epilogue) {}

  void run(const Block& block) {
    const Microkernels& micro = microkernels();
    if (!spare_) begin();
    // Whole rows of a factor for each channel, say, are the same in every block.
    const bool repeats = block.columns == formula_.shape.back() && block.rows <= rows_held_;
    size_t value = 0;
    for (const Formula::Input& input : formula_.inputs) {
      if (!repeats || std::any_of(input.strides.begin(), input.strides.end() - 1, std::identity()))
        values_[value] = values_of(input, formula_.shape, block, spare(value));
      ++value;
    }
    if (!repeats) rows_held_ = block.rows;
    value += formula_.numbers.size();

    const int64_t size = block.rows * block.columns;
    const Epilogue last = advanced(epilogue_, block.row * formula_.shape.back() + block.column);
    const bool is_plain = only_stores_floats(last);
    float* result = nullptr;
    for (const auto& [operation, operands] : formula_.steps) {
      result = is_plain && value + 1 == values_.size() ? static_cast<float*>(last.output.data) : spare(value);
      const float *const a = values_[operands[0]], *const b = values_[operands[1]];
      if (const Activation* activation = std::get_if<Activation>(&operation))
        micro.pointwise({const_cast<float*>(a)}, {{result}, {}, *activation, *b, -INFINITY, INFINITY}, 0, size);
      else
        micro.arithmetic(std::get<Arithmetic>(operation), a, b, values_[operands[2]], size, result);
      values_[value++] = result;
    }
    if (!is_plain) micro.pointwise({result}, last, 0, size);
  }

 private:
  void begin() {
    thread_local Scratch<float> scratch;
    values_.resize(formula_.inputs.size() + formula_.numbers.size() + formula_.steps.size());
    spare_ = scratch.reserve(values_.size() * kBlockValues);
    for (size_t value = formula_.inputs.size(); const float number : formula_.numbers) {
      std::fill_n(spare(value), kBlockValues, number);
      values_[value] = spare(value), ++value;
    }
  }

  float* spare(size_t value) const { return spare_ + value * kBlockValues; }

  const Formula& formula_;
  const Epilogue& epilogue_;
  std::vector<const float*> values_;
  float* spare_ = nullptr;
  int64_t rows_held_ = 0;
};

}  // namespace

void evaluate(const Formula& given, const Epilogue& epilogue) {
  const Formula formula = with_fewest_axes(given);
  int64_t size = 1;
  for (const int64_t each : formula.shape) size *= each;
  const int64_t width = formula.shape.back(), rows = size / width, parts = ceil_div(width, kBlockValues);
  const int64_t columns = parts > 1 ? round_up(ceil_div(width, parts), kPanel) : width;
  const int64_t height = parts > 1 ? 1 : kBlockValues / width, blocks = ceil_div(rows, height) * parts;
  const int threads = threads_for(size * (formula.inputs.size() + formula.steps.size()) / 4);
  run_tasks(
      ceil_div(blocks, kBlocksPerTask), threads, [&, evaluator = Evaluator(formula, epilogue)](int64_t task) mutable {
        for (int64_t block = task * kBlocksPerTask; block < std::min(blocks, (task + 1) * kBlocksPerTask); ++block) {
          const int64_t row = block / parts * height, column = block % parts * columns;
          evaluator.run({row, std::min(height, rows - row), column, std::min(columns, width - column)});
        }
      });
}

}  // namespace pq
