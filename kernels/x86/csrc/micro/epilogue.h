// Residual, activation, clamp and requantization, a panel of columns at a time.
#pragma once

#include "requantize.h"

namespace pq {
namespace {

// Applies an epilogue to a panel of values and stores it.
template <Storage kResidual, bool kActivates, bool kQuantizes>
struct Writer {
  Reader<kResidual> residual;
  void* output;
  Activation activation;
  float slope;
  F32 inverse_scale, low, high;  // the bounds are in output steps if the output is quantized
  I32 zero_point;

  explicit Writer(const Epilogue& e)
      : residual(e.residual), output(e.output.data), activation(e.activation), slope(e.slope),
        inverse_scale(splat(1.f / e.output.scale)), low(splat(e.low)), high(splat(e.high)),
        zero_point(splat(e.output.zero_point)) {
    if (kQuantizes) {
      const float first = -e.output.zero_point, last = 255 + first;
      low = clamp(low * inverse_scale, first, last);
      high = clamp(high * inverse_scale, first, last);
    }
  }

  PQ_INLINE void write(PanelValues values, int64_t index, int columns) const {
    if constexpr (kResidual != Storage::kAbsent) {
      const PanelValues added = residual.read(index, columns);
      PQ_UNROLL for (int v = 0; v < kPerPanel; ++v) values.vectors[v] += added.vectors[v];
    }
    I32 codes[kPerPanel];
    PQ_UNROLL for (int v = 0; v < kPerPanel; ++v) {
      F32& value = values.vectors[v];
      if (kActivates) value = activate(value, activation, slope);
      if (kQuantizes) codes[v] = round_to_int(min(max(value * inverse_scale, low), high)) + zero_point;
      if (!kQuantizes) value = min(high, max(low, value));  // in this order a NaN stays
    }
    if (kQuantizes) {
      store_first(static_cast<uint8_t*>(output) + index, to_bytes(codes), columns);
    } else if constexpr (kPerPanel == 1) {
      store_first(static_cast<float*>(output) + index, values.vectors[0], columns * sizeof(float));
    } else if (columns == kPanel) {
      PQ_UNROLL for (int v = 0; v < kPerPanel; ++v) store(static_cast<float*>(output) + index + v * kLanes, values.vectors[v]);
    } else {
      const PanelValues copy = values;
      __builtin_memcpy(static_cast<float*>(output) + index, &copy, columns * sizeof(float));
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
    case Storage::kAbsent: return with_writer_adding<Storage::kAbsent>(e, body);
    case Storage::kBytes: return with_writer_adding<Storage::kBytes>(e, body);
    case Storage::kFloats: return with_writer_adding<Storage::kFloats>(e, body);
  }
}

void finish(const Tile& tile, const Scaling& scaling, const Epilogue& epilogue, const Region& region) {
  const float* const row_scales = scaling.rows;
  const bool floats = scaling.floats;
  if (epilogue.only_requantizes() && !row_scales && !floats) {
    return (epilogue.residual.data ? requantize<true> : requantize<false>)(tile, scaling, epilogue, region);
  }
  int64_t starts[kTileRows];
  for (int r = 0; r < region.rows; ++r) starts[r] = row_start(region, epilogue.output.stride, r);
  with_writer(epilogue, [&, rows = region.rows](const auto writer) {
    // The scales of these panels stay in registers while the rows pass.
    const auto write_panels = [&](auto panels, int64_t column, int columns) __attribute__((always_inline)) {
      constexpr int kPanels = decltype(panels)::value;
      F32 scale[kPanels * kPerPanel], bias[kPanels * kPerPanel];
      PQ_UNROLL for (int v = 0; v < kPanels * kPerPanel; ++v) {
        scale[v] = load<F32>(scaling.columns + column + v * kLanes);
        bias[v] = load<F32>(scaling.bias + column + v * kLanes);
      }
      for (int r = 0; r < rows; ++r) {
        const float row_scale = row_scales ? row_scales[r] : 1;
        PQ_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
          PanelValues values;
          PQ_UNROLL for (int i = 0; i < kPerPanel; ++i) {
            const int v = panel * kPerPanel + i;
            const I32 bits = load<I32>(&tile.sums[r][column + v * kLanes]);
            values.vectors[i] = (floats ? F32(bits) : to_float(bits)) * row_scale * scale[v] + bias[v];
          }
          writer.write(values, starts[r] + column + panel * kPanel, columns);
        }
      }
    };
    if (kPerPanel == 1 && region.columns == kTileColumns) return write_panels(std::integral_constant<int, kTilePanels>(), 0, kPanel);
    along_row(region.columns, [&](int64_t column, int columns) __attribute__((always_inline)) {
      write_panels(std::integral_constant<int, 1>(), column, columns);
    });
  });
}

template <Storage kInput>
void pointwise_from(const Matrix& input, const Epilogue& epilogue, int64_t begin, int64_t end) {
  const Reader<kInput> reader(input);
  with_writer(epilogue, [&](const auto writer) {
    along_row(end - begin, [&](int64_t i, int columns) __attribute__((always_inline)) {
      writer.write(reader.read(begin + i, columns), begin + i, columns);
    });
  });
}

void pointwise(const Matrix& input, const Epilogue& epilogue, int64_t begin, int64_t end) {
  (input.quantized ? pointwise_from<Storage::kBytes> : pointwise_from<Storage::kFloats>)(input, epilogue, begin, end);
}

}  // namespace
}  // namespace pq
