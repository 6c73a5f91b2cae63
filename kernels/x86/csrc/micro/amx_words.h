// Attention's products of int16 on AMX tiles, which multiply only bytes.
//
// A word is 256 * its signed high byte + its unsigned low one, so four products of bytes give the same sums as VNNI.
#pragma once

#include "amx_tiles.h"

namespace pq {
namespace {

// One step of a tile of rows, or of a panel.
struct SplitTile {
  U16 low[kAmxRows], high[kAmxRows];

  // Takes the step's first and second half in turn. Any order does, since both operands have the same.
  PQ_INLINE void set(int row, U16 first, U16 second) {
    low[row] = (first & 0x00ff) | second << 8, high[row] = first >> 8 | (second & 0xff00);
  }

  PQ_INLINE void take_rows(const int32_t* pairs, int64_t stride, int rows, int64_t depth) {
    const auto half = [&](int first) PQ_INLINED {
      const int count = min<int64_t>(depth - first, kLanes);
      return count > 0 ? load_first<U16>(pairs + first, 4 * count) : U16{};
    };
    if (depth >= kStepPairs) {
      for (int r = 0; r < rows; ++r, pairs += stride) set(r, load<U16>(pairs), load<U16>(pairs + kLanes));
    } else {
      for (int r = 0; r < rows; ++r, pairs += stride) set(r, half(0), half(kLanes));
    }
  }

  PQ_INLINE void take_panel(const int32_t* pairs, int64_t stride, int64_t depth) {
    const auto row = [&](int k) PQ_INLINED { return load<U16>(pairs + k * stride); };
    if (depth >= kStepPairs) {
      for (int k = 0; k < kAmxRows; ++k) set(k, row(k), row(k + kAmxRows));
    } else {
      for (int k = 0; k < kAmxRows; ++k)
        set(k, k < depth ? row(k) : U16{}, k + kAmxRows < depth ? row(k + kAmxRows) : U16{});
    }
  }
};
static_assert(sizeof(SplitTile) == kSplitDwords * 4);

// Multiplies a tile of rows by a panel, again and again. The sums of each product are stored between the instructions
// of the next, and joined during the one after that, when they have reached the cache.
class WordProducts {
 public:
  explicit WordProducts(int64_t output_stride) : stride_(output_stride) {}

  // Rows that are null are still in their tiles.
  PQ_INLINE void multiply(const SplitTile* rows, const SplitTile* panel, bool starts) {
    Sums& before = sums_[turn_ ^ 1];
    const auto restart = [&]<int kPart>(Constant<kPart>) PQ_INLINED {
      if (starts) store_tile<kPart>(before.parts[kPart], kAmxBytes), zero_tile<kPart>();
    };
    load_tile<6, true>(panel->low, kAmxBytes);
    if (rows) load_tile<4>(rows->low, kAmxBytes);
    restart(Constant<0>()), multiply_tiles<0, 4, 6, uint8_t, uint8_t>();
    load_tile<7, true>(panel->high, kAmxBytes);
    restart(Constant<1>()), multiply_tiles<1, 4, 7, uint8_t, int8_t>();
    if (rows) load_tile<5>(rows->high, kAmxBytes);
    multiply_tiles<1, 5, 6, int8_t, uint8_t>();
    restart(Constant<2>()), multiply_tiles<2, 5, 7, int8_t, int8_t>();
  }

  // Says where the product belongs, after its last step.
  PQ_INLINE void send_to(int32_t* output, int rows) {
    Sums& own = sums_[turn_];
    join(own), own.output = output, own.rows = rows, turn_ ^= 1;
  }

  PQ_INLINE ~WordProducts() {
    auto& last = sums_[turn_ ^ 1].parts;
    store_tile<0>(last[0], kAmxBytes), store_tile<1>(last[1], kAmxBytes), store_tile<2>(last[2], kAmxBytes);
    join(sums_[turn_]), join(sums_[turn_ ^ 1]);
  }

 private:
  struct Sums {
    U32 parts[3][kAmxRows];  // by their power of 256
    int32_t* output;
    int rows = 0;
  };

  PQ_INLINE void join(const Sums& sums) const {
    int32_t* row = sums.output;
    const int64_t stride = stride_;
    const auto join_row = [&](int r) PQ_INLINED {
      store(row, (sums.parts[2][r] << 16) + (sums.parts[1][r] << 8) + sums.parts[0][r]), row += stride;
    };
    if (sums.rows == kAmxRows) {
      PQ_FOR_UNROLLED (int r = 0; r < kAmxRows; ++r) join_row(r);
    } else {
      for (int r = 0, count = sums.rows; r < count; ++r) join_row(r);
    }
  }

  const ConfiguredTiles configured_{kAmxRows, kAmxBytes};
  const int64_t stride_;
  int turn_ = 0;
  Sums sums_[2];
};

PQ_INLINE void split_rows(Dwords a, GemmSize size, int row, SplitTile* split) {
  const int32_t* const first = static_cast<const int32_t*>(a.data) + row * a.stride;
  for (int at = 0; at < size.depth; at += kStepPairs)
    split++->take_rows(first + at, a.stride, min(kAmxRows, size.rows - row), size.depth - at);
}

void split_panels(Dwords b, GemmSize size, int32_t* output) {
  SplitTile* split = reinterpret_cast<SplitTile*>(output);
  for (int64_t panel = 0; panel * kPanel < size.columns; ++panel) {
    const int32_t* const first = static_cast<const int32_t*>(b.data) + panel * b.panel_stride;
    for (int64_t at = 0; at < size.depth; at += kStepPairs)
      split++->take_panel(first + at * b.stride, b.stride, size.depth - at);
  }
}

void multiply_split(Dwords a, Dwords b, GemmSize size, int32_t* output, int64_t output_stride) {
  const int steps = (size.depth + kStepPairs - 1) / kStepPairs;
  SplitTile rows[kMostWordSteps];
  WordProducts products(output_stride);
  for (int row = 0; row < size.rows; row += kAmxRows, output += kAmxRows * output_stride) {
    split_rows(a, size, row, rows);
    const SplitTile* panel = static_cast<const SplitTile*>(b.data);
    for (int64_t column = 0; column < size.columns; column += kPanel, panel += b.panel_stride / kSplitDwords) {
      products.multiply(column == 0 || steps > 1 ? rows : nullptr, panel, true);
      for (int step = 1; step < steps; ++step) products.multiply(rows + step, panel + step, false);
      products.send_to(output + column, min(kAmxRows, size.rows - row));
    }
  }
}

void keep_tiles(void (*body)(void*), void* argument) {
  const ConfiguredTiles configured(kAmxRows, kAmxBytes);
  body(argument);
}

}  // namespace
}  // namespace pq
