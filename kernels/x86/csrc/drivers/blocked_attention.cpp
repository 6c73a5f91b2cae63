// Scaled dot-product attention in 16 bits, on uint8 queries, keys and values or on rounded floats.
//
// A thread packs one head's keys and values, and then takes tiles of its queries. A tile meets one block of keys at a
// time, so its scores stay in the cache.
#include <cfloat>

#include "amx_head.h"
#include "drivers.h"

namespace pq {
namespace {

constexpr int kFewQueries = 8;  // up to this many do not pay for rounding the keys and values

bool hides(MaskRow mask, int64_t key) { return mask.bools ? !mask.bools[key] : mask.floats[key] <= kHidden; }

// Keys share their scales, so through its rounding a key would reach the queries that it is hidden from.
bool hides_keys_from_some(const Attention& p) {
  for (int64_t sequence = 0; p.mask.values.data && sequence < p.batch; ++sequence) {
    const MaskRow first = p.mask_row(sequence, 0, 0), last = p.mask_row(sequence, 0, p.queries - 1);
    bool differs = false;
    for (int64_t key = 0; key < p.keys; ++key) differs |= hides(first, key) != hides(last, key);
    if (differs) return true;
  }
  return p.causal;
}

// A task is some of a head's tiles of queries.
struct Tiling {
  const AttentionKernel& kernel = microkernels().attention;
  bool on_amx;
  int threads;
  int64_t queries, row_unit, tiles, parts;

  explicit Tiling(const Attention& p)
      : on_amx(p.queries >= kAmxRows && AmxHead::suits(p.features)),
        queries(p.queries),
        row_unit(on_amx ? kAmxRows : kernel.row_unit),
        tiles(ceil_div(p.queries, on_amx ? AmxHead::tile_rows(p.keys) : kernel.tile_rows)) {
    constexpr int64_t kTaskCycles = 30'000;
    const int64_t heads = p.batch * p.query_heads, cycles = p.queries * p.keys * (p.features + p.value_features) / 32;
    threads = threads_for(heads * cycles);
    parts = std::min(tiles, std::max(ceil_div(cycles, kTaskCycles), ceil_div(threads, heads)));
  }

  int64_t first_row(int64_t tile) const {
    return std::min(queries, ceil_div(queries, row_unit) * tile / tiles * row_unit);
  }
};

class Worker {
 public:
  Worker(const Attention& problem, const Tiling& tiling, const Epilogue& epilogue)
      : p_(problem), tiling_(tiling), epilogue_(epilogue) {
    epilogue_.output.stride = p_.query_heads * p_.value_features;
  }

  void operator()(int64_t task) {
    on_amx_ ? AmxHead::keeping_tiles([&] { run(task); }) : run(task);
  }

 private:
  void run(int64_t task) {
    const int64_t index = task / tiling_.parts, part = task % tiling_.parts;
    sequence_ = index / p_.query_heads, head_ = index % p_.query_heads;
    if (packed_ < 0) reserve();
    if (index / group_ != packed_) pack_head();
    packed_ = index / group_;
    for (int64_t tile = tiling_.tiles * part / tiling_.parts; tile < tiling_.tiles * (part + 1) / tiling_.parts;
         ++tile) {
      const int64_t first = tiling_.first_row(tile);
      attend(first, tiling_.first_row(tile + 1) - first);
    }
  }

  void reserve() {
    thread_local Scratch<int32_t> words;
    thread_local Scratch<float> floats;
    thread_local Scratch<const void*> starts;
    thread_local Scratch<uint8_t> bytes;
    keys_ = words.reserve(padded_keys_ * (depth_ + width_) / 2 + kTileRows * (depth_ / 2 + stride_ + width_));
    values_ = keys_ + padded_keys_ * depth_ / 2, queries_ = values_ + padded_keys_ * width_ / 2;
    products_ = queries_ + kTileRows * depth_ / 2, sums_ = products_ + kTileRows * stride_;
    results_ = floats.reserve((kTileRows + 2) * width_ + 2 * depth_);
    key_steps_ = results_ + kTileRows * width_, value_steps_ = key_steps_ + depth_, zeros_ = value_steps_ + width_;
    std::fill_n(zeros_, std::max(depth_, width_), 0.f);
    starts_ = starts.reserve(std::max<int64_t>(padded_keys_, kTileRows));
    hidden_ = bytes.reserve(p_.keys);
    std::fill_n(hidden_, p_.keys, 0);
  }

  // Lists rows of the sequence, and makes room for whole units of them by repeating the last.
  HeadRows rows_of(const Heads& heads, int64_t head, int64_t first, int64_t count, int64_t features, int unit) const {
    const uint8_t* const start = start_of(heads, sequence_, head, first);
    const int64_t padded = round_up(count, unit), stride = heads.values.stride * element_bytes_;
    for (int64_t i = 0; i < padded; ++i) starts_[i] = start + std::min(i, count - 1) * stride;
    return {starts_, padded, features, heads.values};
  }

  const uint8_t* start_of(const Heads& heads, int64_t sequence, int64_t head, int64_t token) const {
    return quantized_ ? heads.row<uint8_t>(sequence, head, token)
                      : reinterpret_cast<const uint8_t*>(heads.row<float>(sequence, head, token));
  }

  // Finds the keys that no query sees, such as padding, so that they have no say in the others' rounding.
  void find_hidden_keys() {
    const int64_t heads = p_.mask.head_stride ? group_ : 1, rows = p_.mask.values.stride ? p_.queries : 1,
                  keys = p_.keys;
    uint8_t* __restrict const hidden = hidden_;
    std::fill_n(hidden, keys, 1);
    uint8_t any = 1;
    for (int64_t i = 0; any && i < heads * rows; ++i) {
      const MaskRow mask = p_.mask_row(sequence_, head_ / group_ * group_ + i / rows, i % rows);
      any = 0;
      for (int64_t key = 0; key < keys; ++key) any |= hidden[key] &= hides(mask, key);
    }
    // A finite mask that hides all keys leaves them equal weights.
    if (std::find(hidden, hidden + keys, 0) == hidden + keys) std::fill_n(hidden, keys, 0);
  }

  void pack_head() {
    const bool is_masked = !quantized_ && p_.mask.values.data;
    if (is_masked && (packed_ < 0 || packed_ / p_.key_heads != sequence_ || p_.mask.head_stride)) find_hidden_keys();
    const auto without_hidden = [&](HeadRows rows, bool pads) {
      for (int64_t i = 0; !quantized_ && i < rows.count; ++i) {
        if (i < p_.keys ? hidden_[i] : pads) starts_[i] = zeros_;
      }
      return rows;
    };
    kernel_.pack_keys(without_hidden(rows_of(p_.key, head_ / group_, 0, p_.keys, p_.features, kPanel), is_masked),
                      keys_, key_steps_);
    kernel_.pack_values(
        without_hidden(rows_of(p_.value, head_ / group_, 0, p_.keys, p_.value_features, kWordUnit), true),
        kernel_.block_keys, values_, value_steps_);
    if (on_amx_) amx_.take(keys_from(0), values_from(0), p_.keys, p_.features, p_.value_features);
  }

  Dwords keys_from(int64_t key) const { return {keys_ + key * depth_ / 2, kPanel, kPanel * depth_ / 2}; }
  Dwords values_from(int64_t key) const { return {values_ + key * width_ / 2, width_}; }

  void score(int rows, int64_t key, int keys) const {
    const Dwords queries{queries_, depth_ / 2};
    if (on_amx_) return amx_.score(queries, rows, key, keys, products_, stride_);
    kernel_.score(queries, keys_from(key), {rows, ceil_div(p_.features, 2), keys}, {}, products_, stride_);
  }

  void mix(int rows, int64_t key, int keys) const {
    const Dwords weights{products_, stride_};
    if (on_amx_) return amx_.mix(weights, rows, key, keys, sums_, width_);
    kernel_.mix(weights, values_from(key), {rows, ceil_div(keys, 2), p_.value_features}, {}, sums_, width_);
  }

  // Rows of a head lie too far apart for the CPU to guess the next.
  void fetch(const Heads& heads, int64_t sequence, int64_t head, int64_t first, int64_t end, int64_t features) const {
    Footprint{reinterpret_cast<const char*>(start_of(heads, sequence, head, 0)), heads.values.stride * element_bytes_,
              int(features * element_bytes_)}
        .fetch(first, end - first);
  }

  // Fetches what follows a tile: its output, the next queries, and its share of the next head's keys and values.
  void fetch_ahead(int64_t first, int rows, int step) const {
    const bool is_last_head = head_ + 1 == p_.query_heads;
    const int64_t sequence = std::min(p_.batch - 1, sequence_ + is_last_head), head = is_last_head ? 0 : head_ + 1;
    const int64_t begin = p_.keys * first / p_.queries, end = p_.keys * (first + rows) / p_.queries;
    if (step == 0) fetch(p_.key, sequence, head / group_, begin, end, p_.features);
    if (step == 1) fetch(p_.value, sequence, head / group_, begin, end, p_.value_features);
    if (step == 2) fetch(p_.query, sequence, head, first, first + rows, p_.features);
  }

  void attend(int64_t first, int rows) {
    alignas(64) float steps[kTileRows] = {};
    kernel_.pack_queries(rows_of(p_.query, head_, first, rows, p_.features, 1), key_steps_, p_.scale, queries_, steps);
    RunningSoftmax softmax;
    std::fill_n(softmax.peaks, kTileRows, -FLT_MAX), std::fill_n(softmax.totals, kTileRows, 0.f);
    const int64_t end = p_.causal ? std::min(p_.keys, first + rows) : p_.keys;
    const bool is_biased = p_.bias.values.data;
    const MaskRow mask =
        is_biased ? MaskRow{p_.biased_rows(sequence_, head_, first, rows)} : p_.mask_row(sequence_, head_, first);
    const bool joins = end > kernel_.block_keys;
    for (int64_t key = 0; key < end; key += kernel_.block_keys) {
      const int keys = std::min<int64_t>(kernel_.block_keys, end - key);
      if (key == 0) fetch_ahead(first, rows, 0);
      score(rows, key, keys);
      if (key == 0) fetch_ahead(first, rows, 1);
      kernel_.weigh({products_,
                     stride_,
                     rows,
                     keys,
                     steps,
                     {mask.floats ? mask.floats + key : nullptr, mask.bools ? mask.bools + key : nullptr},
                     is_biased ? p_.keys : p_.mask.values.stride,
                     p_.causal ? first + 1 - key : keys},
                    softmax);
      if (key == 0) fetch_ahead(first, rows, 2);
      mix(rows, key, keys);
      if (joins) kernel_.join(sums_, softmax, key == 0, rows, width_, results_);
    }
    // A row that is all masked has no weights, and gets zeros.
    for (int r = 0; r < rows; ++r) steps[r] = 1 / std::max(softmax.totals[r], 1.f);
    micro_.finish_rows({joins ? static_cast<void*>(results_) : sums_, width_},
                       {value_steps_, zeros_, steps, joins || kernel_.float_sums}, epilogue_,
                       {sequence_ * p_.queries + first, head_ * p_.value_features, rows, int(p_.value_features)});
  }

  const Attention& p_;
  const Tiling& tiling_;
  Epilogue epilogue_;
  const Microkernels& micro_ = microkernels();
  const AttentionKernel& kernel_ = micro_.attention;
  const bool on_amx_ = tiling_.on_amx;
  AmxHead amx_;
  const bool quantized_ = p_.query.values.quantized;
  const int64_t element_bytes_ = element_bytes(p_.query.values), group_ = p_.query_heads / p_.key_heads;
  const int64_t depth_ = round_up(p_.features, kWordUnit), width_ = round_up(p_.value_features, kWordUnit);
  const int64_t padded_keys_ = round_up(p_.keys, kWordUnit);
  const int64_t stride_ = std::min<int64_t>(padded_keys_, kernel_.block_keys) + kPanel;  // an odd number of lines

  int64_t packed_ = -1, sequence_ = 0, head_ = 0;
  int32_t *keys_ = nullptr, *values_ = nullptr, *queries_ = nullptr, *products_ = nullptr, *sums_ = nullptr;
  float *results_ = nullptr, *key_steps_ = nullptr, *value_steps_ = nullptr, *zeros_ = nullptr;
  const void** starts_ = nullptr;
  uint8_t* hidden_ = nullptr;
};

}  // namespace

bool blocked_attention(const Attention& p, const Epilogue& epilogue) {
  const auto rounds = [&] {
    return p.may_round && p.queries > kFewQueries && !p.skip_masked_keys && !hides_keys_from_some(p);
  };
  if (p.keys == 0 || !(p.query.values.quantized || rounds())) return false;
  const Tiling tiling(p);
  run_tasks(p.batch * p.query_heads * tiling.parts, tiling.threads, Worker(p, tiling, epilogue));
  return true;
}

}  // namespace pq
