// Residual, activation, clamp and requantization, a few vectors of columns at a time.
#pragma once

#include "requantize.h"

namespace pq {
namespace {

// Applies an epilogue to some values of a row, and stores them.
template <Storage kResidual, bool kActivates, bool kQuantizes>
struct Writer {
  Reader<kResidual> residual;
  void* output;
  Activation activation;
  float slope;
  bool has_bounds;
  F32 inverse_scale, low, high;  // the bounds are in output steps if the output is quantized
  I32 zero_point;

  explicit Writer(const Epilogue& e)
      : residual(e.residual),
        output(e.output.data),
        activation(e.activation),
        slope(e.slope),
        has_bounds(e.low > -__builtin_inff() || e.high < __builtin_inff()),
        inverse_scale(splat(1.f / e.output.scale)),
        low(splat(e.low)),
        high(splat(e.high)),
        zero_point(splat(e.output.zero_point)) {
    if (kQuantizes) {
      const float first = -e.output.zero_point, last = 255 + first;
      low = clamp(low * inverse_scale, first, last);
      high = clamp(high * inverse_scale, first, last);
    }
  }

  template <int N>
  PQ_INLINE void write(Values<N> values, int64_t index, int columns) const {
    if constexpr (kResidual != Storage::kAbsent)
      values = each([](F32 a, F32 b) { return a + b; }, values, residual.template read<N>(index, columns));
    if (kActivates) values = activate(values, activation, slope);
    if constexpr (kQuantizes) {
      I32 codes[N];
      PQ_FOR_UNROLLED (int v = 0; v < N; ++v)
        codes[v] = round_to_int(min(max(values.vectors[v] * inverse_scale, low), high)) + zero_point;
      return store_codes(static_cast<uint8_t*>(output) + index, codes, columns);
    }
    if (has_bounds)
      values = each([&](F32 value) { return min(high, max(low, value)); }, values);  // in this order a NaN stays
    float* const target = static_cast<float*>(output) + index;
    if constexpr (N == 1) {
      store_first(target, values.vectors[0], columns * sizeof(float));
    } else if (columns == N * kLanes) {
      store_floats(target, values);
    } else {
      const Values<N> copy = values;
      __builtin_memcpy(target, &copy, columns * sizeof(float));
    }
  }
};

// Calls `body` with the Writer that is compiled for this kind of epilogue.
template <Storage kResidual, class Body>
PQ_INLINE void with_writer_adding(const Epilogue& e, Body body) {
  const bool activates = e.activation != Activation::kNone;
  if (activates && e.output.quantized) return body(Writer<kResidual, true, true>(e));
  if (activates) return body(Writer<kResidual, true, false>(e));
  if (e.output.quantized) return body(Writer<kResidual, false, true>(e));
  body(Writer<kResidual, false, false>(e));
}

template <class Body>
PQ_INLINE void with_writer(const Epilogue& e, Body body) {
  switch (storage_of(e.residual)) {
    case Storage::kAbsent:
      return with_writer_adding<Storage::kAbsent>(e, body);
    case Storage::kBytes:
      return with_writer_adding<Storage::kBytes>(e, body);
    case Storage::kFloats:
      return with_writer_adding<Storage::kFloats>(e, body);
  }
}

__attribute__((noinline)) void finish_rows(Dwords values, const Scaling& scaling, const Epilogue& epilogue,
                                           const Region& region) {
  const float* const row_scales = scaling.rows;
  const bool floats = scaling.floats;
  int64_t starts[kTileRows];
  for (int r = 0; r < region.rows; ++r) starts[r] = row_start(region, epilogue.output.stride, r);
  with_writer(epilogue, [&, values, rows = region.rows](const auto writer) {
    along_wide_row(region.columns, [&]<int N>(Constant<N>, int64_t column, int columns) PQ_INLINED {
      // The scales of these columns stay in registers while the rows pass.
      const auto scales = read_floats<N>(scaling.columns, column, N * kLanes);
      const auto biases = read_floats<N>(scaling.bias, column, N * kLanes);
      const float* row = static_cast<const float*>(values.data);
      for (int r = 0; r < rows; ++r, row += values.stride) {
        const auto scaled = [&, row_scale = row_scales ? row_scales[r] : 1](F32 bits, F32 scale, F32 bias) {
          // A row's scale may be near either end of float's range, so it comes last.
          return (floats ? bits : to_float(I32(bits))) * scale * row_scale + bias;
        };
        writer.write(each(scaled, read_floats<N>(row, column, N * kLanes), scales, biases), starts[r] + column,
                     columns);
      }
    });
  });
}

void finish(const Tile& tile, const Scaling& scaling, const Epilogue& epilogue, const Region& region) {
  const bool adds = epilogue.residual.data, activates = epilogue.activation != Activation::kNone;
  if (!epilogue.has_only_bytes() || (adds && activates) || scaling.rows || scaling.floats)
    return finish_rows({&tile, kTileColumns}, scaling, epilogue, region);
  if (activates) return requantize<false, true>(tile, scaling, epilogue, region);
  (adds ? requantize<true, false> : requantize<false, false>)(tile, scaling, epilogue, region);
}

template <Storage kInput>
void pointwise_from(const Matrix& input, const Epilogue& epilogue, int64_t begin, int64_t end) {
  const Reader<kInput> reader(input);
  with_writer(epilogue, [&](const auto writer) {
    along_wide_row(end - begin, [&]<int N>(Constant<N>, int64_t i, int columns) PQ_INLINED {
      writer.write(reader.template read<N>(begin + i, columns), begin + i, columns);
    });
  });
}

void pointwise(const Matrix& input, const Epilogue& epilogue, int64_t begin, int64_t end) {
  (input.quantized ? pointwise_from<Storage::kBytes> : pointwise_from<Storage::kFloats>)(input, epilogue, begin, end);
}

}  // namespace
}  // namespace pq
