// Depthwise convolution with the usual square windows. A task is a band of output rows, whose input is read where it
// lies.
#include "pixel.h"

namespace pq {

constexpr int64_t kMostRows = 32, kBandBytes = 64 << 10;

bool depthwise_along_lines(const Activations& input, const Geometry& g, const TapPair* weights,
                           const Channels& channels, const Epilogue& epilogue) {
  const int size = g.kernel[2], stride = g.stride[2];
  const bool is_usual = (size == 3 || size == 5 || size == 7) && g.kernel == Extent{1, size, size} && stride <= 2 &&
                        g.stride[1] == stride && volume(g.dilation) == 1 && g.input[0] == 1 && g.output[0] == 1;
  if (!is_usual) return false;
  const Microkernels& micro = microkernels();
  const int64_t height = g.output[1], width = g.output[2], line_bytes = g.input[2] * g.channels;
  const int threads = threads_for(g.batch * height * width * g.channels * (size * size + 4) / 20);
  const bool to_bytes = epilogue.only_requantizes() && !epilogue.residual.data && !input.per_image;
  const int64_t most_rows =
      std::clamp<int64_t>(to_bytes ? kBandBytes / (width * g.channels) : kTileRows / width, 1, kMostRows);
  const int64_t bands = std::min(height, round_up(ceil_div(height, most_rows), ceil_div(threads, g.batch)));
  const int64_t parts = to_bytes ? 1 : ceil_div(width, kTileRows);  // of a line

  run_tasks(g.batch * bands, threads, [&](int64_t task) {
    thread_local Scratch<uint8_t> scratch;
    const int64_t image = task / bands, top = height * (task % bands) / bands;
    const int rows = height * (task % bands + 1) / bands - top;
    const int32_t zero_point = input.zero_point_of(image);
    const uint8_t *starts[2 * kMostRows + 7], *padding = nullptr;
    for (int64_t i = 0, y = top * stride - g.padding[1]; i < (rows - 1) * stride + size; ++i, ++y) {
      if (!inside(y, g.input[1]) && !padding)
        padding = static_cast<uint8_t*>(std::memset(scratch.reserve(line_bytes), zero_point, line_bytes));
      starts[i] = inside(y, g.input[1]) ? input.data + row_start(g, image, 0, y) : padding;
    }
    float row_scales[kTileRows];
    if (input.per_image) std::fill_n(row_scales, kTileRows, input.per_image[image].scale);
    Tile tile;
    for (int64_t part = 0, x = 0; part < parts; ++part) {
      const int pixels = width * (part + 1) / parts - x;
      const int64_t pixel = (image * height + top) * width + x;
      for (int64_t c = 0; c < g.channels; c += kTileColumns) {
        const int columns = std::min<int64_t>(kTileColumns, g.channels - c);
        const Lines lines{size, stride, starts, g.channels, g.input[2], x * stride - g.padding[2],
                          c,    rows,   pixels, columns};
        const TapPair* const taps = weights + c / kTileColumns * ((size * size + 1) / 2);
        const Scaling scaling{channels.scales + c, channels.bias + c, input.per_image ? row_scales : nullptr};
        if (to_bytes) {
          micro.depthwise_lines_to_bytes(lines, taps, channels.weight_sums + c, zero_point, scaling, epilogue, pixel);
        } else {
          micro.depthwise_lines(lines, taps, channels.weight_sums + c, zero_point, tile);
          micro.finish(tile, scaling, epilogue, {pixel, c, rows * pixels, columns});
        }
      }
      x += pixels;
    }
  });
  return true;
}

}  // namespace pq
