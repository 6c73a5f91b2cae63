// Quantization, dequantization, sums and activations of whole tensors.
#include "drivers.h"

namespace pq {

void pointwise(const Matrix& input, int64_t size, const Epilogue& epilogue) {
  constexpr int64_t kTask = 8192;
  const Microkernels& micro = microkernels();
  run_tasks(ceil_div(size, kTask), threads_for(size / 2), [&](int64_t task) {
    micro.pointwise(input, epilogue, task * kTask, std::min(size, (task + 1) * kTask));
  });
}

Activations quantize_images(const float* input, int64_t images, int64_t size) {
  thread_local Scratch<uint8_t> bytes;
  thread_local Scratch<RowQParams> parameters;
  uint8_t* const data = bytes.reserve(images * size);
  RowQParams* const per_image = parameters.reserve(images);
  const Microkernels& micro = microkernels();
  const int64_t per_task = ceil_div(8192, size);
  run_tasks(ceil_div(images, per_task), threads_for(images * size / 2), [&](int64_t task) {
    for (int64_t i = task * per_task; i < std::min(images, (task + 1) * per_task); ++i) {
      per_image[i] = micro.quantize_row(input + i * size, size, data + i * size);
    }
  });
  return {data, 0, per_image};
}

}  // namespace pq
