// The AMX instructions. GCC's intrinsics do not declare the memory that they touch, so these are in assembly.
#pragma once

#include "../amx.h"
#include "simd.h"

namespace pq {
namespace {

constexpr int kTileRegisters = 8;

// What ldtilecfg reads.
struct alignas(64) TileShapes {
  uint8_t palette = 1, reserved[15] = {};
  std::uint16_t bytes[16] = {};
  uint8_t rows[16] = {};
};
static_assert(sizeof(TileShapes) == 64);

}  // namespace
}  // namespace pq

#if defined(PQ_EMULATE) || defined(PQ_EMULATE_TILES)
#include "amx_emulation.h"
#else
#include <sys/syscall.h>
#include <unistd.h>

namespace pq {
namespace {

constexpr bool kEmulatesTiles = false;

// Linux grants them to all threads of a process, unless one has a signal stack that is too small to save them on.
inline bool request_tiles() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

PQ_INLINE void configure_tiles(const TileShapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes) : "memory"); }
PQ_INLINE void read_tile_shapes(TileShapes& shapes) { asm volatile("sttilecfg %0" : "=m"(shapes)); }
PQ_INLINE void release_tiles() { asm volatile("tilerelease" : : : "memory"); }

template <int T>
PQ_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(T));
}

// What is loaded `kOnce` displaces little else in the L1 cache.
template <int T, bool kOnce = false>
PQ_INLINE void load_tile(const void* first, int64_t stride) {
  if constexpr (kOnce)
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(first), "r"(stride), "i"(T) : "memory");
  else
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(first), "r"(stride), "i"(T) : "memory");
}

template <int T>
PQ_INLINE void store_tile(void* first, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(first), "r"(stride), "i"(T) : "memory");
}

// C[r][n] += sum over k of A[r][k] * B[k / 4][n][k % 4], where each operand is uint8_t or int8_t
template <int C, int A, int B, class OfA = uint8_t, class OfB = int8_t>
PQ_INLINE void multiply_tiles() {
#define PQ_MULTIPLY(name) asm volatile(name " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B))
  if constexpr (std::is_signed_v<OfA> && std::is_signed_v<OfB>) PQ_MULTIPLY("tdpbssd");
  if constexpr (std::is_signed_v<OfA> && !std::is_signed_v<OfB>) PQ_MULTIPLY("tdpbsud");
  if constexpr (!std::is_signed_v<OfA> && std::is_signed_v<OfB>) PQ_MULTIPLY("tdpbusd");
  if constexpr (!std::is_signed_v<OfA> && !std::is_signed_v<OfB>) PQ_MULTIPLY("tdpbuud");
#undef PQ_MULTIPLY
}

}  // namespace
}  // namespace pq
#endif

namespace pq {
namespace {

// Shapes the tiles while it lives. Other libraries share the thread, so no shape can be kept between calls. Some, such
// as llama.cpp, shape theirs only once, and would die of an illegal instruction unless those came back. Tiles 0 to 3
// hold sums of one panel, 4 and 5 hold rows, and 6 and 7 hold weights.
struct ConfiguredTiles {
  PQ_INLINE ConfiguredTiles(int rows, int depth) {
    read_tile_shapes(found);
    TileShapes shapes;
    for (int tile = 0; tile < kTileRegisters; ++tile) {
      shapes.rows[tile] = tile < 6 ? rows : depth / 4;
      shapes.bytes[tile] = tile == 4 || tile == 5 ? depth : kAmxBytes;
    }
    changes = __builtin_memcmp(&found, &shapes, sizeof shapes) != 0;
    if (changes) configure_tiles(shapes);
  }
  PQ_INLINE ~ConfiguredTiles() {
    if (changes) found.palette ? configure_tiles(found) : release_tiles();
  }

  TileShapes found;
  bool changes;
};

}  // namespace
}  // namespace pq
