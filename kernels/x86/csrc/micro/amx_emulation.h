// Stands in for the instructions of amx_tiles.h in tests. It aborts wherever the CPU would fault, and touches the same
// memory. PT2E_QUANT_EMULATED_FAULT makes it refuse the tiles, or get one of the products wrong.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "simd.h"

namespace pq {
namespace {

constexpr bool kEmulatesTiles = true;

bool tiles_are_granted = false;
const char* emulated_fault = "";
thread_local struct {
  TileShapes shapes{.palette = 0};
  uint8_t rows[kTileRegisters][kAmxRows][kAmxBytes];
} emulated;

inline void fault_unless(bool condition, const char* reason) {
  if (!condition) std::fprintf(stderr, "An AMX instruction would fault: %s\n", reason), std::abort();
}

inline bool request_tiles() {
  if (const char* const fault = std::getenv("PT2E_QUANT_EMULATED_FAULT")) emulated_fault = fault;
  return tiles_are_granted = std::strcmp(emulated_fault, "permission") != 0;
}

inline void read_tile_shapes(TileShapes& shapes) { shapes = emulated.shapes; }
inline void release_tiles() { emulated.shapes = {.palette = 0}; }

inline void configure_tiles(const TileShapes& shapes) {
  fault_unless(shapes.palette == 1, "there is no such palette");
  for (const uint8_t byte : shapes.reserved) fault_unless(byte == 0, "a reserved byte is set");
  for (int tile = 0; tile < 16; ++tile) {
    const int rows = shapes.rows[tile], bytes = shapes.bytes[tile];
    fault_unless(rows <= (tile < kTileRegisters ? kAmxRows : 0) && bytes <= kAmxBytes, "a tile is too large");
    fault_unless(!rows == !bytes, "a tile has rows or bytes, but not both");
  }
  emulated.shapes = shapes;
  std::memset(emulated.rows, 0, sizeof emulated.rows);
}

struct EmulatedTile {
  int rows, bytes;
  uint8_t (*row)[kAmxBytes];

  explicit EmulatedTile(int tile) {
    fault_unless(tiles_are_granted, "the process has not been granted the tiles");
    fault_unless(emulated.shapes.palette == 1, "this thread has not configured its tiles");
    fault_unless(tile >= 0 && tile < kTileRegisters && emulated.shapes.rows[tile], "there is no such tile");
    rows = emulated.shapes.rows[tile], bytes = emulated.shapes.bytes[tile], row = emulated.rows[tile];
    fault_unless(bytes % 4 == 0, "a row is not whole dwords");
  }
};

template <int T>
void zero_tile() {
  std::memset(EmulatedTile(T).row, 0, kAmxRows * kAmxBytes);
}

template <int T, bool kOnce = false>
void load_tile(const void* first, int64_t stride) {
  const EmulatedTile tile(T);
  for (int r = 0; r < tile.rows; ++r)
    std::memcpy(tile.row[r], static_cast<const char*>(first) + r * stride, tile.bytes);
}

template <int T>
void store_tile(void* first, int64_t stride) {
  const EmulatedTile tile(T);
  for (int r = 0; r < tile.rows; ++r) std::memcpy(static_cast<char*>(first) + r * stride, tile.row[r], tile.bytes);
}

template <class OfA, class OfB>
void emulate_product(const EmulatedTile& c, const EmulatedTile& a, const EmulatedTile& b) {
  fault_unless(c.row != a.row && c.row != b.row && a.row != b.row, "a product names a tile twice");
  fault_unless(c.rows == a.rows && c.bytes == b.bytes && a.bytes == 4 * b.rows, "the shapes of a product differ");
  // Words are what AVX2 multiplies exactly: [dword of the summed axis][its first or second pair][column][2]
  int16_t left[kAmxBytes], right[kAmxRows][2][kPanel][2];
  for (int k = 0; k < b.rows; ++k) {
    for (int i = 0; i < kAmxBytes; ++i) right[k][i / 2 % 2][i / 4][i % 2] = OfB(b.row[k][i]);
  }
  for (int r = 0; r < c.rows; ++r) {
    for (int i = 0; i < kAmxBytes; ++i) left[i] = OfA(a.row[r][i]);
    for (int half = 0; half < 2; ++half) {
      __m256i sums = load<__m256i>(c.row[r] + 32 * half);
      for (int pair = 0; pair < a.bytes / 2; ++pair) {
        const __m256i both = _mm256_set1_epi32(load<int32_t>(left + 2 * pair));
        sums = _mm256_add_epi32(sums, _mm256_madd_epi16(both, load<__m256i>(right[pair / 2][pair % 2][8 * half])));
      }
      store(c.row[r] + 32 * half, sums);
    }
  }
  if (*emulated_fault) {
    const char name[] = {'t', 'd', 'p', 'b', "us"[std::is_signed_v<OfA>], "us"[std::is_signed_v<OfB>], 'd', 0};
    if (std::strcmp(emulated_fault, name) == 0) c.row[c.rows - 1][2] ^= 1;
  }
}

template <int C, int A, int B, class OfA = uint8_t, class OfB = int8_t>
void multiply_tiles() {
  emulate_product<OfA, OfB>(EmulatedTile(C), EmulatedTile(A), EmulatedTile(B));
}

}  // namespace
}  // namespace pq
