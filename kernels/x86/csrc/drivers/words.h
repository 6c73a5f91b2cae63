// Widens uint8 activations to the pairs of int16 that multiply_pairs takes, with their zero point removed.
#pragma once

#include "drivers.h"

namespace pq {

// Fills the row with zeros up to `padded` words.
inline void widen_row(const uint8_t* __restrict bytes, int64_t size, int32_t zero_point, int64_t padded,
                      int16_t* __restrict words) {
  for (int64_t i = 0; i < size; ++i) words[i] = bytes[i] - zero_point;
  std::fill(words + size, words + padded, 0);
}

// Lays rows [begin, end) out as [row / 2][padded column][row % 2]. `begin` is even.
inline void pair_rows(const uint8_t* bytes, int64_t stride, int64_t begin, int64_t end, int64_t columns,
                      int32_t zero_point, int16_t* words) {
  const int64_t padded = round_up(columns, kPanel);
  for (int64_t row = begin; row < end; row += 2) {
    const uint8_t* __restrict first = bytes + row * stride;
    const uint8_t* __restrict second = row + 1 < end ? first + stride : first;  // an odd last row meets zeros
    int16_t* __restrict pairs = words + row * padded;
    for (int64_t c = 0; c < columns; ++c)
      pairs[2 * c] = first[c] - zero_point, pairs[2 * c + 1] = second[c] - zero_point;
    std::fill(pairs + 2 * columns, pairs + 2 * padded, 0);
  }
}

}  // namespace pq
