// Attention's two products on AMX tiles. A head's keys and values of 16 bits are split into bytes once, for all the
// queries that follow.
#pragma once

#include "../amx.h"
#include "runtime.h"

namespace pq {

class AmxHead {
 public:
  // Narrow heads would leave half of each tile empty.
  static bool suits(int64_t features) {
    const AmxKernels* const amx = microkernels().amx;
    return amx && (features > kStepKeys / 2 || amx->is_emulated) && features <= kMostWordSteps * kStepKeys;
  }

  // The multiplier falls asleep during each softmax, so there should be few. But whole blocks' scores must fit in L1.
  static int tile_rows(int64_t keys) { return keys > kMostBlockKeys ? 2 * kAmxRows : kTileRows; }

  // Runs products, and whatever lies between them, without configuring the tiles for each.
  template <class Body>
  static void keeping_tiles(Body body) {
    microkernels().amx->keep_tiles([](void* given) { (*static_cast<Body*>(given))(); }, &body);
  }

  static constexpr int kStepKeys = 2 * kStepPairs;  // blocks of keys start at multiples of this

  // Takes them as multiply_pairs would. They are valid until this thread takes another head.
  void take(Dwords keys, Dwords values, int64_t count, int64_t features, int64_t value_features) {
    thread_local Scratch<int32_t> scratch;
    count_ = count, features_ = features, value_features_ = value_features;
    const int64_t key_dwords = ceil_div(count, kPanel) * panel_dwords(features);
    keys_ = scratch.reserve(key_dwords + ceil_div(value_features, kPanel) * panel_dwords(count));
    values_ = keys_ + key_dwords;
    amx_->split_panels(keys, {0, pairs(features), count}, keys_);
    amx_->split_panels(values, {0, pairs(count), value_features}, values_);
  }

  void score(Dwords queries, int rows, int64_t first, int keys, void* scores, int64_t stride) const {
    const int64_t panel = panel_dwords(features_);
    amx_->multiply_split(queries, {keys_ + first / kPanel * panel, 0, panel}, {rows, pairs(features_), keys},
                         static_cast<int32_t*>(scores), stride);
  }

  void mix(Dwords weights, int rows, int64_t first, int keys, void* sums, int64_t stride) const {
    amx_->multiply_split(weights, {values_ + panel_dwords(first), 0, panel_dwords(count_)},
                         {rows, pairs(keys), value_features_}, static_cast<int32_t*>(sums), stride);
  }

 private:
  static int64_t pairs(int64_t words) { return ceil_div(words, 2); }
  static int64_t panel_dwords(int64_t words) { return ceil_div(words, kStepKeys) * kSplitDwords; }

  const AmxKernels* amx_ = microkernels().amx;
  int64_t count_ = 0, features_ = 0, value_features_ = 0;
  int32_t *keys_ = nullptr, *values_ = nullptr;
};

}  // namespace pq
