// An int8 linear layer on one or two rows.
#include "drivers.h"
#include "streams.h"

namespace pq {

bool streamed_linear(const Activations& input, const Geometry& g, const PackedWeights& w, const Epilogue& epilogue) {
  const bool is_linear =
      volume(g.kernel) == 1 && volume(g.input) == 1 && g.output == g.input && g.padding == Extent{} && w.groups == 1;
  if (!is_linear || g.batch > kMostRowsToStream) return false;
  thread_local Scratch<uint8_t> scratch;
  const Microkernels& micro = microkernels();
  const int64_t panels = ceil_div(w.outputs_per_group, kPanel), stride = w.chunks * kChunk;
  uint8_t* const rows = scratch.reserve(g.batch * stride);
  float scales[kMostRowsToStream];
  for (int r = 0; r < g.batch; ++r) {
    std::copy_n(input.data + r * g.channels, g.channels, rows + r * stride);
    scales[r] = input.per_image ? input.per_image[r].scale : 1;
  }
  run_spans(panels, threads_for(panels * w.chunks * 30), [&](const Span& span) {
    int32_t sums[kMostRowsToStream][kSpanColumns];
    span.stream({w.channels.weight_sums, w.channels.scales, w.channels.bias}, [&](const int64_t (&indices)[kStreams]) {
      const int8_t* weights[kStreams];
      for (int i = 0; i < kStreams; ++i) weights[i] = w.data + indices[i] * w.chunks * kChunkBytes;
      for (int r = 0; r < g.batch; ++r) {
        int32_t each[kStreams][kPanel];
        micro.gemm.multiply_streams(rows + r * stride, weights, w.chunks, each[0]);
        for (int i = 0; i < kStreams; ++i)
          std::memcpy(&sums[r][(indices[i] - span.first) * kPanel], each[i], sizeof each[i]);
      }
    });
    span.for_each_tile(w.outputs_per_group, [&](int64_t column, int columns) {
      Tile tile;
      for (int r = 0; r < g.batch; ++r) {
        const std::uint32_t zero_point = input.zero_point_of(r);
        const int32_t* const row = &sums[r][column - span.first * kPanel];
        for (int c = 0; c < round_up(columns, kPanel); ++c)
          tile.sums[r][c] = row[c] - zero_point * w.channels.weight_sums[column + c];
      }
      micro.finish(tile, {w.channels.scales + column, w.channels.bias + column, input.per_image ? scales : nullptr},
                   epilogue, {0, column, int(g.batch), columns});
    });
  });
  return true;
}

}  // namespace pq
