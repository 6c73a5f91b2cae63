// Reads rows of quantized tables.
#include <stdexcept>
#include <string>

#include "drivers.h"

namespace pq {
namespace {

template <class Body>
void for_each_row(const Indices& indices, int64_t rows, int64_t cycles, Body body) {
  for (int64_t i = 0; i < indices.count; ++i) {
    if (indices[i] >= 0 && indices[i] < rows) continue;
    throw std::out_of_range("index out of range: a table of " + std::to_string(rows) + " rows has no row " +
                            std::to_string(indices[i]));
  }
  const int64_t per_task = ceil_div(16384, cycles);
  run_tasks(ceil_div(indices.count, per_task), threads_for(indices.count * cycles), [&](int64_t task) {
    for (int64_t i = task * per_task; i < std::min(indices.count, (task + 1) * per_task); ++i) body(i, indices[i]);
  });
}

}  // namespace

void lookup(const Indices& indices, const Int8Table& table, float* output) {
  for_each_row(indices, table.rows, table.size, [&](int64_t i, int64_t row) {
    const int64_t size = table.size;
    const float scale = table.scales[row];
    float* const target = output + i * size;
    if (!table.is_packed) {
      std::transform(table.codes + row * size, table.codes + (row + 1) * size, target,
                     [=](float x) { return x * scale; });
      return;
    }
    const int8_t* const first = table.codes + row / kPanel * ceil_div(size, kChunk) * kChunkBytes + row % kPanel * 4;
    for (int64_t k = 0; k < size; ++k) target[k] = first[k / 4 * kStepBytes + k % 4] * scale;
  });
}

void lookup(const Indices& indices, const GroupedWeights& table, float* output) {
  const int64_t depth = table.panel.blocks * kBlock;
  for_each_row(indices, table.outputs, 4 * depth, [&](int64_t i, int64_t row) {
    thread_local Scratch<uint8_t> byte_scratch;
    thread_local Scratch<float> float_scratch;
    uint8_t* const codes = byte_scratch.reserve(depth * kPanel);
    float* const decoded = float_scratch.reserve(depth * kPanel);
    const GroupedPanel panel = table.panel_at(row / kPanel);
    microkernels().unpack(panel, codes);
    microkernels().decode(panel, codes, decoded);
    const float *const column = decoded + row % kPanel, scale = table.scales[row];
    for (int64_t k = 0; k < table.inputs; ++k) output[i * table.inputs + k] = column[k * kPanel] * scale;
  });
}

}  // namespace pq
