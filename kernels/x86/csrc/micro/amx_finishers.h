// The epilogue of a span of columns, set up once, so that it can run a few rows at a time between tile instructions.
#pragma once

#include "amx_tiles.h"
#include "epilogue.h"

namespace pq {
namespace {

constexpr int kStripRows = 2 * kAmxRows;

// The sums of one or two tiles of rows, for one span.
struct Strip {
  int32_t (*sums)[kTileColumns];
  const int32_t* outputs;  // as in AmxProduct
  int rows;
  int64_t column;
};

// Where a strip's rows lie in the output and in the residual. The sizes are those of their elements, or 0.
template <int kOutputSize, int kResidualSize>
class StripRows {
 public:
  PQ_INLINE StripRows(const AmxProduct& p, const Epilogue& e)
      : output_(e.output.data), residual_(e.residual.data), stride_(e.output.stride), first_row_(p.first_output) {}

  // Calls `body(rows of the strip, the index of each in the output)` for kCount rows at a time. One that has no output
  // is replaced by one that has. It fetches the lines that the same rows of the next strip will touch: stores commit in
  // order, so one that missed the cache would hold up those of the tiles.
  template <int kCount, class Body>
  PQ_INLINE void for_each_run(const Strip& strip, int first, int end, const Strip& next, Body body) const {
    for (int64_t r = first; r < end; r += kCount) {
      if (r < next.rows) {
        const int64_t ahead = (first_row_ + next.outputs[r]) * stride_ + next.column;
        fetch<kOutputSize>(output_, ahead), fetch<kResidualSize>(residual_, ahead);
      }
      int64_t rows[kCount], starts[kCount];
      int32_t signs = 0;
      PQ_FOR_UNROLLED (int i = 0; i < kCount; ++i) rows[i] = r + i, signs |= strip.outputs[r + i];
      if (__builtin_expect(signs < 0, false)) {
        int64_t present = -1;
        PQ_FOR_UNROLLED (int i = 0; i < kCount; ++i) present = strip.outputs[r + i] < 0 ? present : r + i;
        if (present < 0) continue;
        PQ_FOR_UNROLLED (int i = 0; i < kCount; ++i) rows[i] = strip.outputs[r + i] < 0 ? present : r + i;
      }
      PQ_FOR_UNROLLED (int i = 0; i < kCount; ++i) starts[i] = (first_row_ + strip.outputs[rows[i]]) * stride_;
      body(rows, starts);
    }
  }

 private:
  template <int kSize>
  static PQ_INLINE void fetch(const void* matrix, int64_t index) {
    PQ_FOR_UNROLLED (int line = 0; line < kSize; ++line)
      __builtin_prefetch(static_cast<const char*>(matrix) + index * kSize + 64 * line, 0, 2);
  }

  const void *output_, *residual_;
  int64_t stride_, first_row_;
};

// A finisher writes rows [first, end) of a strip, which come in multiples of its `row_unit`.
template <bool kAdds, bool kActivates>
class Requantizing {
 public:
  PQ_INLINE Requantizing(const AmxProduct& p, const AmxSpan& span, const Epilogue& e)
      : rows_(p, e),
        columns_(span.columns),
        to_({p.scales + span.panel * kPanel, p.bias + span.panel * kPanel}, e, span.column, span.columns) {
    PQ_FOR_UNROLLED (int v = 0; v < kTilePanels; ++v)
      offsets_[v] = v * kPanel < columns_ ? load<U32>(p.weight_sums + (span.panel + v) * kPanel) * p.zero_point : U32{};
  }

  PQ_INLINE int row_unit() const { return to_.rows_at_once((columns_ + kPanel - 1) / kPanel); }

  PQ_INLINE void finish(const Strip& strip, int first, int end, const Strip& next) const {
    const auto finish_panels = [&]<int kPanels>(Constant<kPanels>, int columns) PQ_INLINED {
      constexpr int kCount = Requantizer<kAdds, kActivates>::rows_at_once(kPanels);
      const auto write = [&](const int64_t* rows, const int64_t* starts) PQ_INLINED {
        const auto exact = [&](int r, int v)
                               PQ_INLINED { return I32(load<U32>(strip.sums[rows[r]] + v * kPanel) - offsets_[v]); };
        const U8 bytes = to_.template pack<kPanels, kCount>(exact, starts, 0, columns);
        to_.template store<kPanels, kCount>(bytes, starts, 0, columns);
      };
      rows_.template for_each_run<kCount>(strip, first, end, next, write);
    };
    if (columns_ == kTileColumns) return finish_panels(Constant<kTilePanels>(), kTileColumns);
    with_constant<kTilePanels>((columns_ + kPanel - 1) / kPanel,
                               [&](auto panels) PQ_INLINED { finish_panels(panels, columns_); });
  }

 private:
  StripRows<1, kAdds> rows_;
  int columns_;
  Requantizer<kAdds, kActivates> to_;
  U32 offsets_[kTilePanels];
};

// Any other epilogue, and rows that have their own scales.
template <Storage kResidual, bool kActivates, bool kQuantizes>
class Writing {
 public:
  PQ_INLINE Writing(const AmxProduct& p, const AmxSpan& span, const Epilogue& e)
      : rows_(p, e),
        writer_(e),
        columns_(span.columns),
        weight_sums_(p.weight_sums + span.panel * kPanel),
        scales_(p.scales + span.panel * kPanel),
        bias_(p.bias + span.panel * kPanel),
        qparams_(p.qparams),
        zero_point_(p.zero_point) {
    PQ_FOR_UNROLLED (int v = 0; v < kTilePanels; ++v) panels_[v] = v * kPanel < columns_ ? panel(v) : Panel{};
  }

  PQ_INLINE int row_unit() const { return 1; }

  PQ_INLINE void finish(const Strip& strip, int first, int end, const Strip& next) const {
    const auto write_row = [&](const int64_t* rows, const int64_t* starts) PQ_INLINED {
      const RowQParams row = qparams_ ? qparams_[strip.outputs[*rows]] : RowQParams{1, zero_point_};
      const I32 zero_points = splat(row.zero_point * (1 + (128 << 16)));
      const auto scaled = [&](int v, const Panel& own) PQ_INLINED {
        const I32 sums = add_word_products(load<I32>(strip.sums[*rows] + v * kPanel), own.offsets, zero_points);
        return to_float(sums) * own.scales * row.scale + own.bias;
      };
      if (__builtin_expect(columns_ == kTileColumns, true)) {
        Values<kTilePanels> values;
        PQ_FOR_UNROLLED (int v = 0; v < kTilePanels; ++v) values.vectors[v] = scaled(v, panels_[v]);
        return writer_.write(values, *starts + strip.column, kTileColumns);
      }
      for (int v = 0; v * kPanel < columns_; ++v) {
        writer_.write(Values<1>{scaled(v, panel(v))}, *starts + strip.column + v * kPanel,
                      min(kPanel, columns_ - v * kPanel));
      }
    };
    rows_.template for_each_run<1>(strip, first, end, next, write_row);
  }

 private:
  struct Panel {
    I32 offsets;  // minus the weight sums, as two words that count ones and 128s: their product takes one instruction
    F32 scales, bias;
  };

  PQ_INLINE Panel panel(int v) const {
    const I32 sums = -load<I32>(weight_sums_ + v * kPanel);
    return {(sums & 127) | I32(U32(sums >> 7) << 16), load<F32>(scales_ + v * kPanel), load<F32>(bias_ + v * kPanel)};
  }

  StripRows<kQuantizes ? 1 : 4, kResidual == Storage::kFloats ? 4 : kResidual == Storage::kBytes> rows_;
  Writer<kResidual, kActivates, kQuantizes> writer_;
  int columns_;
  const int32_t* weight_sums_;
  const float *scales_, *bias_;
  const RowQParams* qparams_;
  int32_t zero_point_;
  Panel panels_[kTilePanels];
};

// Calls `body` with the type of the finisher that suits a product.
template <class Body>
PQ_INLINE void with_finisher(const AmxProduct& p, const Epilogue& e, Body body) {
  using std::type_identity;
  const bool adds = e.residual.data, activates = e.activation != Activation::kNone;
  if (e.has_only_bytes() && !(adds && activates) && !p.qparams) {
    if (activates) return body(type_identity<Requantizing<false, true>>());
    return adds ? body(type_identity<Requantizing<true, false>>()) : body(type_identity<Requantizing<false, false>>());
  }
  with_writer(e, [&]<Storage kResidual, bool kActivates, bool kQuantizes>(Writer<kResidual, kActivates, kQuantizes>) {
    body(type_identity<Writing<kResidual, kActivates, kQuantizes>>());
  });
}

}  // namespace
}  // namespace pq
