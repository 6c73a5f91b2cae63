// Weights of 1 to 8 bits in groups, times float activations.
#pragma once

#include "grouped.h"

namespace pq {
namespace {

// Reads the code in the low byte of each lane as a sign, an exponent and a mantissa.
struct Minifloat {
  int shift, sign_shift;
  std::uint32_t magnitude_mask, exponent_offset;
  float smallest_normal;

  explicit Minifloat(const GroupedPanel& panel)
      : shift(23 - panel.mantissa_bits), sign_shift(32 - panel.bits), magnitude_mask((1 << (panel.bits - 1)) - 1) {
    const int bias = (1 << (panel.bits - 2 - panel.mantissa_bits)) - 1;
    exponent_offset = (127 - bias) << 23;
    smallest_normal = 2.f / (1 << bias);
  }

  PQ_INLINE F32 operator()(U32 codes) const {
    const F32 normal = F32(((codes & magnitude_mask) << shift) + exponent_offset);
    // A subnormal has no leading one. Taking that away gives a smaller value for subnormals only.
    return F32(U32(min(normal, normal + normal - smallest_normal)) | ((codes << sign_shift) & 0x80000000));
  }
};

// Any 4-bit float is quicker to look up than to compute.
struct FloatTable {
  F32 values[kPerPanel];

  explicit FloatTable(const GroupedPanel& panel) {
    __builtin_memcpy(values, kNf4Values, sizeof values);
    for (int v = 0; v < kPerPanel && panel.mantissa_bits >= 0; ++v) {
      U32 codes;
      for (int i = 0; i < kLanes; ++i) codes[i] = v * kLanes + i;
      values[v] = Minifloat(panel)(codes);
    }
  }

  PQ_INLINE F32 operator()(U32 codes) const { return look_up(values, codes); }
};

// Calls `body(number, steps)` with what reads an unpacked code, and with the steps of a block that share a scale.
template <class Body>
PQ_INLINE void with_decoding(const GroupedPanel& panel, Body body) {
  const auto with = [&](auto number) PQ_INLINED {
    panel.blocks_per_group ? body(number, Constant<kBlockSteps>()) : body(number, Constant<kBlockSteps / 2>());
  };
  if (panel.mantissa_bits == kInteger || panel.mantissa_bits == kLut4)
    return with([](U32 codes) { return to_float(I32(codes & 255)); });
  panel.bits == 4 ? with(FloatTable(panel)) : with(Minifloat(panel));
}

// Calls `body(first step, group)` for each run of so many steps of a panel.
template <int Steps, class Body>
PQ_INLINE void for_each_run(const GroupedPanel& panel, Body body) {
  if (Steps == kBlockSteps)
    return for_each_block(panel, [&](int64_t block, int64_t group) PQ_INLINED { body(block * Steps, group); });
  for (int64_t run = 0; run < 2 * panel.blocks; ++run) body(run * Steps, min(run, panel.groups - 1));
}

// Calls `body(input channel, its place in its step, vector of output channels, number - zero)` over a run.
template <int Steps, class Number, class Body>
PQ_INLINE void decode_run(const GroupedPanel& panel, const uint8_t* unpacked, int64_t first, int64_t group,
                          const Number& number, Body body) {
  F32 zero[kPerPanel];
  PQ_FOR_UNROLLED (int v = 0; v < kPerPanel; ++v)
    zero[v] = panel.zeros ? per_group(panel, panel.zeros, group, v) : splat(panel.zero);
  for (int64_t step = first; step < first + Steps; ++step) {
    PQ_FOR_UNROLLED (int v = 0; v < kPerPanel; ++v) {
      const U32 codes = load<U32>(unpacked + step * kSliceBytes + v * kBytes);
      PQ_FOR_UNROLLED (int i = 0; i < 4; ++i) body(4 * step + i, i, v, number(codes >> 8 * i) - zero[v]);
    }
  }
}

void decode(const GroupedPanel& given, const uint8_t* unpacked, float* weights) {
  const GroupedPanel panel = given;
  with_decoding(panel, [&]<int Steps>(auto number, Constant<Steps>) {
    for_each_run<Steps>(panel, [&](int64_t first, int64_t group) PQ_INLINED {
      F32 scale[kPerPanel];
      PQ_FOR_UNROLLED (int v = 0; v < kPerPanel; ++v) scale[v] = per_group(panel, panel.scales, group, v);
      decode_run<Steps>(panel, unpacked, first, group, number, [&](int64_t input, int, int v, F32 value) {
        store(weights + input * kPanel + v * kLanes, value * scale[v]);
      });
    });
  });
}

void decode_and_multiply(const GroupedPanel& given, const uint8_t* unpacked, const float* row, float* sums) {
  const GroupedPanel panel = given;
  with_decoding(panel, [&]<int Steps>(auto number, Constant<Steps>) {
    F32 totals[kPerPanel] = {};
    for_each_run<Steps>(panel, [&](int64_t first, int64_t group) PQ_INLINED {
      F32 parts[2][kPerPanel] = {};
      decode_run<Steps>(panel, unpacked, first, group, number,
                        [&](int64_t input, int i, int v, F32 value) { parts[i % 2][v] += value * row[input]; });
      PQ_FOR_UNROLLED (int v = 0; v < kPerPanel; ++v)
        totals[v] += (parts[0][v] + parts[1][v]) * per_group(panel, panel.scales, group, v);
    });
    PQ_FOR_UNROLLED (int v = 0; v < kPerPanel; ++v) store(sums + v * kLanes, totals[v]);
  });
}

}  // namespace
}  // namespace pq
