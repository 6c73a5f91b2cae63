// Attention to a KV cache. schemas.py says what it computes, and cache.py writes the state that it reads.
#pragma once

#include "matmul.h"

namespace pq::ops {

// All that changes between the steps of decoding. It is read when the kernel runs, so a recorded call serves any cache.
struct CacheState {
  int64_t element_bytes, past, batch, capacity, unpadded, unpadded_stride;

  struct Layer {
    int64_t keys, values, scales, heads, key_width, value_width;
  };
  const Layer& layer(int64_t index) const { return reinterpret_cast<const Layer*>(this + 1)[index]; }
};

inline void attend_to_layer(CachedAttention p, const CacheState& state, int64_t index, int64_t bias_width) {
  const CacheState::Layer& layer = state.layer(index);
  if (!p.keys) p.key_heads = layer.heads;
  require(layer.keys && state.batch == p.batch && layer.heads == p.key_heads && p.query_heads % p.key_heads == 0 &&
              layer.key_width == round_up(p.features, kPanel) &&
              layer.value_width == round_up(p.value_features, kPanel),
          "the KV cache was made for other sequences or heads. Start a new cache");
  require(state.past + p.keys <= state.capacity, "the KV cache has no room for ", p.keys, " more tokens");
  require(state.past + p.keys <= bias_width, "the bias has ", bias_width, " keys, not ", state.past + p.keys);
  pq::cached_attention(p, {state.element_bytes, state.past, state.capacity, reinterpret_cast<void*>(layer.keys),
                           reinterpret_cast<void*>(layer.values), reinterpret_cast<float*>(layer.scales),
                           reinterpret_cast<const uint8_t*>(state.unpadded), state.unpadded_stride});
}

inline OwnedTensor cached_attention(const Tensor& query, const std::optional<Tensor>& key,
                                    const std::optional<Tensor>& value, const Tensor& state, int64_t layer,
                                    int64_t value_features, double scale, int64_t window,
                                    const std::optional<Tensor>& bias, double softcap,
                                    const std::optional<Tensor>& sinks, const std::optional<Tensor>& cos,
                                    const std::optional<Tensor>& sin) {
  for (const auto& each : {std::optional(query), key, value, bias, cos, sin})
    require(!each || each->dim() == 4, "attention takes tensors of [batch, heads, tokens, features]");
  require(!key == !value && !cos == !sin, "keys come with values, and cosines with sines");
  CachedAttention p{query.size(0),          query.size(1), key ? key->size(1) : 1, query.size(2),
                    key ? key->size(2) : 0, query.size(3), value_features};
  require(p.key_heads > 0 && p.features > 0 && value_features > 0 && window >= 0, "a size is zero or negative");
  require(!key || !p.queries || p.keys == p.queries, "each new token needs one query and one key");
  p.causal = p.keys, p.window = window, p.scale = scale, p.softcap = softcap, p.angles = cos ? cos->size(3) : 0;
  require(p.angles % 2 == 0 && p.angles <= p.features, "cannot rotate ", p.angles, " of ", p.features, " features");

  std::optional<Strided> held[6];
  auto heads_of = [next = held](const std::optional<Tensor>& tensor, std::array<int64_t, 4> shape,
                                const char* name) mutable {
    for (int axis = 0; tensor && axis < 3; ++axis) shape[axis] = tensor->size(axis) == 1 ? 1 : shape[axis];
    return tensor ? next++->emplace(*tensor, shape, Floats(), kUint8, name).heads : Heads{};
  };
  const int64_t bias_width = bias ? bias->size(3) : INT64_MAX, tokens = std::max(p.queries, p.keys);
  p.query = heads_of(query, {p.batch, p.query_heads, p.queries, p.features}, "query");
  p.key = heads_of(key, {p.batch, p.key_heads, p.keys, p.features}, "key");
  p.value = heads_of(value, {p.batch, p.key_heads, p.keys, value_features}, "value");
  p.bias = heads_of(bias, {p.batch, p.query_heads, p.queries, bias_width}, "bias");
  p.cos = heads_of(cos, {p.batch, 1, tokens, p.angles}, "cos");
  p.sin = heads_of(sin, {p.batch, 1, tokens, p.angles}, "sin");
  p.sinks = sinks ? data_of<float>(*sinks, "sinks", {p.query_heads}) : nullptr;

  const auto* const described = reinterpret_cast<const CacheState*>(data_of<int64_t>(state, "state"));
  const int64_t layers = (state.numel() - int64_t(sizeof(CacheState) / 8)) / int64_t(sizeof(CacheState::Layer) / 8);
  require(0 <= layer && layer < layers, "the KV cache has no layer ", layer);
  OwnedTensor output = allocate({p.batch, p.queries, p.query_heads, value_features}, kFloat);
  p.output = static_cast<float*>(output.data());
  launch([=] { attend_to_layer(p, *described, layer, bias_width); });
  return output;
}

}  // namespace pq::ops
