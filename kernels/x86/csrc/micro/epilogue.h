// Residual, activation, clamp and requantization, a panel of columns at a time.
#pragma once

#include "activations.h"

namespace pq {
namespace {

enum class Storage { kAbsent, kBytes, kFloats };

PQ_INLINE Storage storage_of(const Matrix& matrix) {
  return !matrix.data ? Storage::kAbsent : matrix.quantized ? Storage::kBytes : Storage::kFloats;
}

struct PanelValues {
  F32 vectors[kPerPanel];
};

// Reads a matrix's values as floats. Only a row's last panel has fewer than kPanel columns.
template <Storage kStorage>
struct Reader {
  const void* data;
  I32 zero_point;
  F32 scale;

  explicit Reader(const Matrix& m) : data(m.data), zero_point(splat(m.zero_point)), scale(splat(m.scale)) {}

  PQ_INLINE PanelValues read(int64_t index, int columns) const {
    constexpr int kSize = kStorage == Storage::kBytes ? 1 : 4;
    const uint8_t* source = static_cast<const uint8_t*>(data) + index * kSize;
    std::conditional_t<kSize == 1, Bytes16, PanelValues> whole;
    if (columns < kPanel) whole = load_first<decltype(whole)>(source, columns * kSize), source = reinterpret_cast<uint8_t*>(&whole);
    PanelValues values;
    PQ_UNROLL for (int v = 0; v < kPerPanel; ++v) {
      values.vectors[v] = kStorage == Storage::kBytes ? to_float(load_as_ints(source + v * kLanes) - zero_point) * scale
                                                      : load<F32>(source + v * kBytes);
    }
    return values;
  }
};

// Calls `body(index, columns)` for each panel of a row. For whole panels `columns` is a constant.
template <class Body>
PQ_INLINE void along_row(int64_t size, Body body) {
  int64_t index = 0;
  if (__builtin_constant_p(size)) {
    PQ_UNROLL for (; index + kPanel <= size; index += kPanel) body(index, kPanel);
  }
  for (; index + kPanel <= size; index += kPanel) body(index, kPanel);
  if (index < size) body(index, int(size - index));
}

PQ_INLINE PanelValues read_floats(const float* row, int64_t index, int columns) {
  return Reader<Storage::kFloats>(Matrix{const_cast<float*>(row)}).read(index, columns);
}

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

PQ_INLINE int64_t row_start(const Region& region, int64_t stride, int r) {
  return (region.row + (region.row_offsets ? region.row_offsets[r] : r)) * stride + region.column;
}

// From sums to bytes with only a clamp between, as most static layers go. All scales and zero points fold into one
// multiply-add, and a second for a residual.
template <bool kAdds>
void requantize(const Tile& tile, const Scaling& scaling, const Epilogue& e, const Region region) {
  const float inverse = 1 / e.output.scale, zero_point = e.output.zero_point, residual_scale = e.residual.scale * inverse;
  const uint8_t low = round_to_int(clamp(splat(e.low * inverse + zero_point), 0, 255))[0];
  const F32 high = clamp(splat(e.high * inverse + zero_point), 0, 255);
  const float offset = zero_point - (kAdds ? e.residual.zero_point * residual_scale : 0);
  const Reader<Storage::kBytes> residual(Matrix{e.residual.data});
  uint8_t* const output = static_cast<uint8_t*>(e.output.data);
  const int64_t stride = e.output.stride;
  F32 scales[kTileColumns / kLanes], biases[kTileColumns / kLanes];
  for (int v = 0; v < (region.columns + kPanel - 1) / kPanel * kPerPanel; ++v) {
    scales[v] = load<F32>(scaling.columns + v * kLanes) * inverse;
    biases[v] = load<F32>(scaling.bias + v * kLanes) * inverse + offset;
  }
  const auto codes_of = [&](int r, int64_t start, int64_t column, int columns, I32* codes) __attribute__((always_inline)) {
    const PanelValues added = kAdds ? residual.read(start + column, columns) : PanelValues{};
    PQ_UNROLL for (int v = 0; v < kPerPanel; ++v) {
      const size_t vector = size_t(column) / kLanes + v;
      F32 value = to_float(load<I32>(&tile.sums[r][column + v * kLanes])) * scales[vector] + biases[vector];
      if (kAdds) value += added.vectors[v] * residual_scale;
      codes[v] = round_to_int(min(kBytes > 16 ? value : max(value, F32{}), high));
    }
  };
  // Four vectors are packed at once: a row of the tile at 512 bits, a panel of two rows at 256.
  const auto write_rows = [&](auto size) __attribute__((always_inline)) {
    constexpr int kRows = kPerPanel == 2 ? 2 : 1;
    for (int r = 0; r < region.rows; r += kRows) {
      const int rows[2] = {r, min(r + 1, region.rows - 1)};
      const int64_t starts[2] = {row_start(region, stride, rows[0]), row_start(region, stride, rows[kRows - 1])};
      I32 codes[4] = {};
      if constexpr (kPerPanel == 1) {
        PQ_UNROLL for (int v = 0; v < 4; ++v) {
          if (v * kPanel < size) codes_of(r, starts[0], v * kPanel, min<int>(kPanel, size - v * kPanel), codes + v);
        }
        store_first(output + starts[0], max(pack_bytes(codes), U8{} + low), size);
      } else {
        along_row(size, [&](int64_t column, int columns) __attribute__((always_inline)) {
          PQ_UNROLL for (int i = 0; i < kRows; ++i) codes_of(rows[i], starts[i], column, columns, codes + i * kPerPanel);
          const U8 bytes = max(pack_bytes(codes), U8{} + low);
          PQ_UNROLL for (int i = 0; i < kRows; ++i) store_first(output + starts[i] + column, part_of(bytes, i), columns);
        });
      }
    }
  };
  switch (region.columns) {  // a known width unrolls
    case 1 * kPanel: return write_rows(1 * kPanel);
    case 2 * kPanel: return write_rows(2 * kPanel);
    case 3 * kPanel: return write_rows(3 * kPanel);
    case 4 * kPanel: return write_rows(4 * kPanel);
    default: return write_rows(region.columns);
  }
}

void finish(const Tile& tile, const Scaling& scaling, const Epilogue& epilogue, const Region& region) {
  const float* const row_scales = scaling.rows;
  const bool floats = scaling.floats;
  const Storage residual = storage_of(epilogue.residual);
  if (epilogue.output.quantized && epilogue.activation == Activation::kNone && !row_scales && !floats && residual != Storage::kFloats) {
    return (residual == Storage::kBytes ? requantize<true> : requantize<false>)(tile, scaling, epilogue, region);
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
