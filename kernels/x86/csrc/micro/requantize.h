// From sums to bytes with only a clamp between, as most static layers go.
#pragma once

#include "activations.h"

namespace pq {
namespace {

// All scales and zero points fold into one multiply-add, and a second if it adds a residual.
template <bool kAdds>
class Requantizer {
 public:
  PQ_INLINE Requantizer(const Scaling& scaling, const Epilogue& e, int64_t corner, int columns)
      : output_(static_cast<uint8_t*>(e.output.data) + corner),
        residual_(kAdds ? static_cast<uint8_t*>(e.residual.data) + corner : nullptr) {
    const float inverse = 1 / e.output.scale, zero_point = e.output.zero_point,
                residual_scale = e.residual.scale * inverse;
    const float offset = zero_point - (kAdds ? e.residual.zero_point * residual_scale : 0);
    low_ = U8{} + uint8_t(round_to_int(clamp(splat(e.low * inverse + zero_point), 0, 255))[0]);
    high_ = clamp(splat(e.high * inverse + zero_point), 0, 255), residual_scale_ = splat(residual_scale);
    PQ_FOR_UNROLLED (int v = 0; v < kTileColumns / kLanes; ++v) {
      const bool is_used = v / kPerPanel * kPanel < columns;
      scales_[v] = is_used ? load<F32>(scaling.columns + v * kLanes) * inverse : F32{};
      biases_[v] = is_used ? load<F32>(scaling.bias + v * kLanes) * inverse + offset : F32{};
    }
  }

  PQ_INLINE I32 codes(I32 sums, size_t vector, F32 added = F32{}) const {
    F32 value = to_float(sums) * scales_[vector] + biases_[vector];
    if (kAdds) value += added * residual_scale_;
    return round_to_int(min(kBytes > 16 ? value : max(value, F32{}), high_));
  }

  // The codes of a panel that lies at `column` of a row, which starts at `start`.
  PQ_INLINE void panel_codes(const I32* sums, int64_t start, size_t column, int columns, I32* result) const {
    const PanelValues added =
        kAdds ? Reader<Storage::kBytes>(Matrix{residual_}).read(start + column, columns) : PanelValues{};
    PQ_FOR_UNROLLED (int v = 0; v < kPerPanel; ++v) result[v] = codes(sums[v], column / kLanes + v, added.vectors[v]);
  }

  PQ_INLINE U8 clamped(U8 packed) const { return max(packed, low_); }
  PQ_INLINE uint8_t* output() const { return output_; }

  PQ_INLINE void fetch(int64_t start) const {
    __builtin_prefetch(output_ + start, 0, 2);
    if (kAdds) __builtin_prefetch(residual_ + start, 0, 2);
  }

  // Packs up to four vectors of a row. Only their last panel may be short.
  template <int Panels>
  PQ_INLINE U8 pack(const I32* sums, int64_t start, size_t column, int columns) const {
    I32 all[4] = {};
    PQ_FOR_UNROLLED (int i = 0; i < Panels; ++i) {
      panel_codes(sums + i * kPerPanel, start, column + i * kPanel, i + 1 < Panels ? kPanel : columns - i * kPanel,
                  all + i * kPerPanel);
    }
    return clamped(pack_bytes(all));
  }

 private:
  F32 scales_[kTileColumns / kLanes], biases_[kTileColumns / kLanes], high_, residual_scale_;
  U8 low_;
  uint8_t *output_, *residual_;
};

template <int Panels>
PQ_INLINE void store_panels(uint8_t* output, U8 bytes, int columns) {
  Panels == 1 ? store_first(output, part_of(bytes, 0), columns) : store_first(output, bytes, columns);
}

template <bool kAdds>
void requantize(const Tile& tile, const Scaling& scaling, const Epilogue& epilogue, const Region region) {
  const Requantizer<kAdds> to(scaling, epilogue, 0, region.columns);
  const int64_t stride = epilogue.output.stride;
  const auto sums = [&](int r, int64_t column) { return reinterpret_cast<const I32*>(&tile.sums[r][column]); };
  // Four vectors are packed at once: a row of the tile at 512 bits, a panel of two rows at 256.
  const auto write_rows = [&](auto panels, int columns) PQ_INLINED {
    constexpr int kRows = kPerPanel == 2 ? 2 : 1;
    for (int r = 0; r < region.rows; r += kRows) {
      const int rows[2] = {r, min(r + 1, region.rows - 1)};
      const int64_t starts[2] = {row_start(region, stride, rows[0]), row_start(region, stride, rows[kRows - 1])};
      if constexpr (kPerPanel == 1) {
        store_panels<panels>(to.output() + starts[0], to.template pack<panels>(sums(r, 0), starts[0], 0, columns),
                             columns);
      } else {
        along_row(columns, [&](int64_t column, int count) PQ_INLINED {
          I32 codes[4];
          PQ_FOR_UNROLLED (int i = 0; i < kRows; ++i)
            to.panel_codes(sums(rows[i], column), starts[i], column, count, codes + i * kPerPanel);
          const U8 bytes = to.clamped(pack_bytes(codes));
          PQ_FOR_UNROLLED (int i = 0; i < kRows; ++i)
            store_first(to.output() + starts[i] + column, part_of(bytes, i), count);
        });
      }
    }
  };
  with_constant<kTilePanels>((region.columns + kPanel - 1) / kPanel, [&](auto panels) PQ_INLINED {
    region.columns % kPanel ? write_rows(panels, region.columns)
                            : write_rows(panels, panels * kPanel);  // a known width unrolls
  });
}

}  // namespace
}  // namespace pq
