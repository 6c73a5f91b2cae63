// Picks values from each row, as attention does from the scores of all relative positions.
#include <stdexcept>
#include <string>

#include "drivers.h"

namespace pq {

void gather_columns(const Gathering& g, float* output) {
  const size_t last = g.shape.size() - 1;
  const int64_t width = g.shape[last], step = g.input_strides[last], index_step = g.index_strides[last];
  int64_t rows = 1;
  for (size_t axis = 0; axis < last; ++axis) rows *= g.shape[axis];
  const int64_t at_once = ceil_div(4096, width);
  run_tasks(ceil_div(rows, at_once), threads_for(rows * width), [&](int64_t task) {
    for (int64_t row = task * at_once; row < std::min(rows, (task + 1) * at_once); ++row) {
      const float* values = g.input;
      const int64_t* indices = g.indices;
      for (int64_t axis = last - 1, left = row; left > 0; left /= g.shape[axis--])
        values += left % g.shape[axis] * g.input_strides[axis], indices += left % g.shape[axis] * g.index_strides[axis];
      for (int64_t i = 0; i < width; ++i) {
        const int64_t index = indices[i * index_step];
        if (index < 0 || index >= g.columns)
          throw std::runtime_error("gather's index " + std::to_string(index) + " is out of bounds");
        output[row * width + i] = values[index * step];
      }
    }
  });
}

}  // namespace pq
