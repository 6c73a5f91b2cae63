// The rate of the plain byte multiply, which the profiler compares layers with.
#pragma once

#include "simd.h"

namespace pq {
namespace {

int64_t multiply_registers(int64_t rounds) {
  constexpr int kSums = 10;
  I32 sums[kSums] = {}, a = splat(int32_t(rounds));
  for (int64_t round = 0; round < rounds; ++round) {
    PQ_FOR_UNROLLED (I32& sum : sums) {
      asm volatile("" : "+" PQ_VECTOR_OPERAND(a));  // or the compiler would multiply once
      sum = pinned(add_byte_products(sum, a, a));
    }
  }
  PQ_FOR_UNROLLED (I32& sum : sums) asm volatile("" : "+" PQ_VECTOR_OPERAND(sum));
  return rounds * kSums * kBytes;
}

}  // namespace
}  // namespace pq
