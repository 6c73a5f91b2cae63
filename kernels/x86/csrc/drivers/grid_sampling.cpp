// Bilinear samples of an image at any points, as deformable attention takes them. The coordinates are torch's.
#include "drivers.h"

namespace pq {

void sample_grid(const GridSampling& s, float* output) {
  constexpr int64_t kTaskPoints = 256;
  const Microkernels& micro = microkernels();
  const std::vector<float> zeros(s.channels);
  const int64_t all = s.images * s.points;
  const auto position = [&](float at, int64_t size) {
    return s.at_corners ? (at + 1) * ((size - 1) / 2.f) : (at + 1) * (size / 2.f) - 0.5f;
  };
  run_tasks(ceil_div(all, kTaskPoints), threads_for(all * (s.channels + 32)), [&](int64_t task) {
    for (int64_t point = task * kTaskPoints; point < std::min(all, (task + 1) * kTaskPoints); ++point) {
      const float x = position(s.grid[2 * point], s.width), y = position(s.grid[2 * point + 1], s.height);
      const float left = std::floor(x), top = std::floor(y);
      const float* const image = s.input + point / s.points * s.strides[0];
      const float* corners[4];
      float weights[4];
      for (int i = 0; i < 4; ++i) {
        const float row = top + i / 2, column = left + i % 2;
        const bool is_inside = row >= 0 && row < s.height && column >= 0 && column < s.width;
        corners[i] = is_inside ? image + int64_t(row) * s.strides[1] + int64_t(column) * s.strides[2] : zeros.data();
        weights[i] = (i / 2 ? y - top : 1 - (y - top)) * (i % 2 ? x - left : 1 - (x - left));
      }
      micro.blend_corners(corners, weights, s.channels, output + point * s.channels);
    }
  });
}

}  // namespace pq
