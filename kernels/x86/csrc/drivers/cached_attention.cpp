// Appends keys and values to a KV cache, and attends to it. drivers.h has the cache's layout.
//
// A tile of the query rows that share one head of keys passes over them a block at a time. Each block has a softmax of
// its own, and the blocks are joined in their order, so results do not depend on which thread takes which.
#include <cmath>
#include <utility>

#include "amx_head.h"
#include "drivers.h"

namespace pq {
namespace {

constexpr int kFewRows = 12;         // a whole number of the microkernel's register tiles, at every width
constexpr int kFewestAmxRows = 128;  // over which a thread spreads the cost of splitting a head's words into bytes
constexpr int kScoreStride = kKeyBlock + kPanel;

const float* row_of(const Heads& heads, int64_t batch, int64_t head, int64_t token) {
  return static_cast<const float*>(heads.values.data) + batch * heads.batch_stride + head * heads.head_stride +
         token * heads.values.stride;
}

float* values_of(Partial& partial) { return reinterpret_cast<float*>(&partial + 1); }

// An orthogonal transform of a multiple of 16 values. Given to queries and keys alike, it leaves their products as they
// are, and spreads the few huge channels that keys often have. Rotary embeddings keep it from folding into the weights.
void hadamard(float* x, int64_t size) {
  typedef float Four __attribute__((vector_size(16), aligned(4)));
  Four* const fours = reinterpret_cast<Four*>(x);
  const int64_t run = size & -size;
  const float norm = 1 / std::sqrt(float(run));
  for (int64_t i = 0; i < size / 4; ++i) {
    const Four a = fours[i] * norm, b = Four{a[1], a[0], a[3], a[2]} + a * Four{1, -1, 1, -1};
    fours[i] = Four{b[2], b[3], b[0], b[1]} + b * Four{1, 1, -1, -1};
  }
  for (int64_t half = 1; half < run / 4; half *= 2) {
    for (int64_t i = 0; i < size / 4; i = (i + half + 1) & ~half) {
      const Four a = fours[i], b = fours[i + half];
      fours[i] = a + b, fours[i + half] = a - b;
    }
  }
}

// `Stored` is the type of the cache's elements.
template <class Stored>
class Worker {
  static constexpr bool kIsFloat = std::is_same_v<Stored, float>, kIsBytes = sizeof(Stored) == 1;
  using Operand = std::conditional_t<kIsFloat, float, int16_t>;
  using Sum = std::conditional_t<kIsFloat, float, int32_t>;
  static constexpr int kPair = 4 / sizeof(Operand);  // elements that are multiplied as one

 public:
  Worker(const CachedAttention& problem, const CacheLayer& cache) : p_(problem), cache_(cache) {}

  void run() {
    const int64_t heads = p_.batch * p_.key_heads, first = first_seen(0) / kKeyBlock;
    const int64_t blocks = ceil_div(length_, kKeyBlock) - first, seen = length_ - first_seen(0);
    const int threads = threads_for(heads * (seen + 64) * (rows_ + 8) * (key_width_ + value_width_) / 24);
    if (tiles_ != 1) append_all();
    if (tiles_ != 1 || heads % threads == 0 || blocks < 2) {
      return run_tasks(heads * tiles_, threads, [own = *this](int64_t tile) mutable { own.attend_whole(tile); });
    }
    // Too few heads to share out evenly, so threads share their blocks.
    thread_local Scratch<float> scratch;
    float* const parts = scratch.reserve(heads * blocks * rows_ * partial_size_);
    const auto part = [=, this](int64_t index) { return parts + index * rows_ * partial_size_; };
    run_tasks(heads * blocks, threads, [&, own = *this](int64_t task) mutable {
      const int64_t begin = (first + task % blocks) * kKeyBlock;
      own.attend(task / blocks, begin, begin + kKeyBlock, part(task));
    });
    for (int64_t head = 0; head < heads; ++head) {
      locate(head);
      for (int r = 0; r < rows_; ++r) {
        Partial& whole = partial(part(head * blocks), r);
        for (int64_t block = 1; block < blocks; ++block) {
          Partial& next = partial(part(head * blocks + block), r);
          const Softmax softmax{next.peak, next.total, 1};
          micro_.join_partials(&whole, &softmax, values_of(next), false, 1, value_width_);
        }
        write(r, whole);
      }
    }
  }

 private:
  // The heads of one query are adjacent rows, because they see the same keys.
  int64_t query_of(int r) const { return (first_row_ + r) / group_; }
  int64_t head_of(int r) const { return key_head_ * group_ + (first_row_ + r) % group_; }
  int64_t end_seen(int64_t query) const { return p_.causal ? cache_.past + query + 1 : length_; }
  int64_t first_seen(int64_t query) const { return p_.window ? std::max<int64_t>(end_seen(query) - p_.window, 0) : 0; }
  Partial& partial(float* all, int r) const { return *reinterpret_cast<Partial*>(all + r * partial_size_); }

  void locate_head(int64_t index) {
    thread_local Scratch<float> scratch;
    batch_ = index / p_.key_heads, key_head_ = index % p_.key_heads;
    keys_ = static_cast<Stored*>(cache_.keys) + index * cache_.capacity * key_width_;
    values_ = static_cast<Stored*>(cache_.values) + index * cache_.capacity * value_width_;
    key_scales_ = cache_.scales + 2 * index * cache_.capacity, value_scales_ = key_scales_ + cache_.capacity;
    const int64_t widest = std::max(key_width_, value_width_);
    float* free = scratch.reserve(2 * widest + tile_rows_ * (key_width_ + kScoreStride + value_width_ + partial_size_));
    const auto take = [&]<class T>(T*& buffer, int64_t size) { buffer = reinterpret_cast<T*>(free), free += size; };
    take(floats_, widest), take(row_, widest), take(queries_, tile_rows_ * key_width_),
        take(scores_, tile_rows_ * kScoreStride);
    take(sums_, tile_rows_ * value_width_), take(partials_, tile_rows_ * partial_size_);
  }

  void locate(int64_t tile) {
    locate_head(tile / tiles_);
    first_row_ = tile % tiles_ * tile_rows_, count_ = std::min<int64_t>(tile_rows_, rows_ - first_row_);
  }

  // Rotates a token's head by so many angles, rounds it to at most `limit` steps, and returns its scale.
  float load(const Heads& heads, int64_t head, int64_t token, int64_t features, int64_t angles, float limit,
             Operand* target, bool mixes = false) const {
    const float* __restrict const x = row_of(heads, batch_, head, token);
    float* __restrict const y = kIsFloat ? reinterpret_cast<float*>(target) : floats_;
    const int64_t width = round_up(features, kPanel);
    if constexpr (!kIsFloat) {
      if (!angles && !mixes && features == width) return micro_.round_head(x, width, limit, target);
    }
    if (angles)
      micro_.rotate_head(x, row_of(p_.cos, batch_, 0, token), row_of(p_.sin, batch_, 0, token), angles / 2, y);
    std::fill(std::copy(x + angles, x + features, y + angles), y + width, 0.f);
    if (mixes) hadamard(y, width);
    if constexpr (!kIsFloat) return micro_.round_head(y, width, limit, target);
    return 1;
  }

  // Rows of a head lie too far apart for the CPU to guess the next.
  void fetch(const Heads& heads, int64_t head, int64_t token, int64_t features) const {
    for (int64_t i = 0; i < features; i += kPanel) __builtin_prefetch(row_of(heads, batch_, head, token) + i, 0, 2);
  }

  // Stores those of the new tokens that belong in [begin, end).
  void append(int64_t begin, int64_t end) const {
    constexpr int kAhead = 4;
    for (int64_t at = std::max(begin, cache_.past); at < std::min(end, length_); ++at) {
      const int64_t token = at - cache_.past;
      if (at + kAhead < length_)
        fetch(p_.key, key_head_, token + kAhead, p_.features),
            fetch(p_.value, key_head_, token + kAhead, p_.value_features);
      key_scales_[at] =
          load(p_.key, key_head_, token, p_.features, p_.angles, kIsBytes ? 127 : INT16_MAX, row_, kIsBytes);
      Stored* __restrict const key = keys_ + at / kPanel * kPanel * key_width_ + at % kPanel * kPair;
      for (int64_t i = 0; i < key_width_; i += kPair) std::copy_n(row_ + i, kPair, key + i * kPanel);
      value_scales_[at] = load(p_.value, key_head_, token, p_.value_features, 0, kIsBytes ? 127 : kLargestValue, row_);
      Stored* __restrict const value = values_ + at / kPair * kPair * value_width_ + at % kPair;
      for (int64_t i = 0; i < value_width_; ++i) value[i * kPair] = row_[i];
    }
  }

  void append_all() const {
    constexpr int kTokens = 2 * kPanel;
    const int64_t heads = p_.batch * p_.key_heads, first = cache_.past / kTokens;
    const int64_t runs = ceil_div(length_, kTokens) - first;
    const int threads = threads_for(heads * p_.keys * (key_width_ + value_width_) * 4);
    run_tasks(heads * runs, threads, [&, own = *this](int64_t task) mutable {
      const int64_t begin = (first + task % runs) * kTokens;
      own.locate_head(task / runs), own.append(begin, begin + kTokens);
    });
  }

  Dwords keys_from(int64_t key) const { return {keys_ + key * key_width_, kPanel, kPanel * key_width_ / kPair}; }
  Dwords values_from(int64_t key) const { return {values_ + key * value_width_, value_width_}; }

  void attend_whole(int64_t tile) {
    locate(tile);
    if (on_amx_) {
      if (std::exchange(split_, tile / tiles_) != tile / tiles_)
        amx_.take(keys_from(first_split_), values_from(first_split_), length_ - first_split_, key_width_, value_width_);
      AmxHead::keeping_tiles([&] { attend(tile, 0, length_, partials_); });
    } else {
      attend(tile, 0, length_, partials_);
    }
    for (int r = 0; r < count_; ++r) write(r, partial(partials_, r));
  }

  // To the keys in [begin, end), which are whole blocks.
  void attend(int64_t tile, int64_t begin, int64_t end, float* partials) {
    const bool is_loaded = std::exchange(loaded_, tile) == tile;
    if (!is_loaded) locate(tile);
    begin = std::max(begin, first_seen(query_of(0)) / key_unit_ * key_unit_);
    end = std::min(end, end_seen(query_of(count_ - 1)));
    if (tiles_ == 1) append(begin, end);  // nobody else reads these keys
    for (int r = 0; r < count_; ++r) {
      if (!is_loaded) {
        const int64_t query = query_of(r), head = head_of(r);
        const float scale =
            load(p_.query, head, query, p_.features, p_.angles, INT16_MAX, queries_ + r * key_width_, kIsBytes);
        own_[r] = {query, head, scale * p_.scale};
        if (first_row_ + r + tile_rows_ < rows_)
          fetch(p_.query, head_of(r + tile_rows_), query_of(r + tile_rows_), p_.features);
      }
      std::fill_n(partials + r * partial_size_, partial_size_, 0.f);
      partial(partials, r).peak = -__FLT_MAX__;
    }
    for (int64_t next; begin < end; begin = next) {
      next = std::min(end, round_up(begin + 1, kKeyBlock));
      attend_block(begin, next - begin, partials);
    }
  }

  void attend_block(int64_t begin, int64_t keys, float* partials) const {
    const Stored *const key = keys_ + begin * key_width_, *const value = values_ + begin * value_width_;
    // A single tile finds the cache cold. While it multiplies keys it fetches values, and then the keys that follow.
    const auto ahead = [&](const Stored* data) {
      return tiles_ == 1 ? Prefetch{reinterpret_cast<const int8_t*>(data), kPanel * kPair * sizeof(Stored)}
                         : Prefetch{};
    };
    const bool is_last = begin + keys == length_;
    const int64_t depth = key_width_ / kPair;
    on_amx_
        ? amx_.score({queries_, depth}, count_, begin - first_split_, keys, scores_, kScoreStride)
        : multiply_({queries_, depth}, keys_from(begin), {count_, depth, keys}, ahead(value), scores_, kScoreStride);

    const uint8_t* unpadded = cache_.unpadded ? cache_.unpadded + batch_ * cache_.unpadded_stride + begin : nullptr;
    if (unpadded && !std::memchr(unpadded, 0, keys)) unpadded = nullptr;
    ScoreRow rows[kTileRows];
    for (int r = 0; r < count_; ++r) {
      const auto [query, head, scale] = own_[r];
      const int64_t first = std::clamp<int64_t>(first_seen(query) - begin, 0, keys);
      const int64_t seen = std::clamp(end_seen(query) - begin, first, keys) - first;
      const float* const bias = p_.bias.values.data ? row_of(p_.bias, batch_, head, query) + begin : nullptr;
      rows[r] = {keys, first,   seen, !kIsFloat, scale, p_.softcap, key_scales_ + begin, value_scales_ + begin,
                 bias, unpadded};
    }
    Softmax softmaxes[kTileRows];
    micro_.weigh_scores(scores_, kScoreStride, rows, count_, softmaxes);

    const Dwords weights{scores_, kScoreStride};
    on_amx_ ? amx_.mix(weights, count_, begin - first_split_, keys, sums_, value_width_)
            : multiply_(weights, values_from(begin), {count_, ceil_div(keys, kPair), value_width_},
                        ahead(is_last ? keys_ + cache_.capacity * key_width_ : key + keys * key_width_), sums_,
                        value_width_);
    micro_.join_partials(&partial(partials, 0), softmaxes, sums_, !kIsFloat, count_, value_width_);
  }

  void write(int r, Partial& whole) const {
    const int64_t head = head_of(r);
    const float total = whole.total + (p_.sinks ? std::exp(p_.sinks[head] - whole.peak) : 0);
    const float share = total == 0 ? 0 : 1 / total;
    float* const output = p_.output + ((batch_ * p_.queries + query_of(r)) * p_.query_heads + head) * p_.value_features;
    std::transform(values_of(whole), values_of(whole) + p_.value_features, output, [=](float x) { return x * share; });
  }

  const CachedAttention& p_;
  const CacheLayer& cache_;
  const Microkernels& micro_ = microkernels();
  const int64_t group_ = p_.query_heads / p_.key_heads, rows_ = group_ * p_.queries;
  const bool on_amx_ = sizeof(Stored) == 2 && rows_ >= kFewestAmxRows && AmxHead::suits(p_.features) &&
                       cache_.past + p_.keys > kKeyBlock;
  const int64_t tile_rows_ = on_amx_ ? AmxHead::tile_rows(cache_.past + p_.keys) : kFewRows,
                tiles_ = ceil_div(rows_, tile_rows_);
  const decltype(micro_.multiply_floats) multiply_ = micro_.multiply_cached[sizeof(Stored) / 2];
  const int64_t length_ = cache_.past + p_.keys;
  const int64_t key_width_ = round_up(p_.features, kPanel), value_width_ = round_up(p_.value_features, kPanel);
  const int64_t partial_size_ = sizeof(Partial) / sizeof(float) + value_width_;
  const int64_t key_unit_ = on_amx_ ? AmxHead::kStepKeys : kPanel, first_split_ = first_seen(0) / key_unit_ * key_unit_;

  AmxHead amx_;
  int64_t split_ = -1, loaded_ = -1, batch_, key_head_, first_row_;
  int count_;
  struct {
    int64_t query, head;
    float scale;
  } own_[kTileRows];
  Stored *keys_, *values_;
  float *key_scales_, *value_scales_;
  float *floats_, *scores_, *partials_;
  Operand *row_, *queries_;
  Sum* sums_;
};

}  // namespace

void cached_attention(const CachedAttention& p, const CacheLayer& cache) {
  if (cache.element_bytes == 1) return Worker<int8_t>(p, cache).run();
  if (cache.element_bytes == 2) return Worker<int16_t>(p, cache).run();
  Worker<float>(p, cache).run();
}

}  // namespace pq
