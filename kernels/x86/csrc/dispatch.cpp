// Chooses the table of microkernels by CPUID.
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "microkernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace pq {

extern const Microkernels portable, avx2, avx_vnni, avx512, avx512_vnni;

namespace {

struct Level {
  Microkernels table;
  bool supported;
};

[[maybe_unused]] Microkernels with_vnni(Microkernels table, const Microkernels& vnni) {
  table.name = vnni.name;
  table.vnni = true;
  table.multiply = vnni.multiply;
  table.multiply_registers = vnni.multiply_registers;
  table.multiply_grouped = vnni.multiply_grouped;
  table.multiply_grouped_streams = vnni.multiply_grouped_streams;
  return table;
}

// In order of preference, the best last.
std::vector<Level> levels() {
#if defined(__x86_64__)
#if defined(PQ_EMULATE)
  constexpr bool kEmulated = true;
#else
  constexpr bool kEmulated = false;
#endif
#define PQ_SUPPORTS(feature) (kEmulated || __builtin_cpu_supports(feature))
  const bool has_avx2 = PQ_SUPPORTS("avx2") && PQ_SUPPORTS("fma");
  const bool has_avx512 = has_avx2 && PQ_SUPPORTS("avx512bw") && PQ_SUPPORTS("avx512dq") && PQ_SUPPORTS("avx512vl");
  unsigned eax = 0, ebx, ecx, edx;  // Clang 14 has no name for AVX-VNNI
  __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
  return {{portable, true},
          {avx2, has_avx2},
          {with_vnni(avx2, avx_vnni), has_avx2 && (kEmulated || (eax >> 4 & 1))},
          {avx512, has_avx512},
          {with_vnni(avx512, avx512_vnni), has_avx512 && PQ_SUPPORTS("avx512vnni")}};
#else
  return {{portable, true}};
#endif
}

Microkernels choose() {
  const char* variable = std::getenv("PT2E_QUANT_ISA");
  const std::string cap = variable ? variable : "";
  Microkernels best = portable;
  std::string names;
  for (const Level& level : levels()) {
    if (level.supported) best = level.table;
    if (cap == level.table.name) return best;
    names += std::string(" ") + level.table.name;
  }
  if (!cap.empty()) throw std::invalid_argument("PT2E_QUANT_ISA is '" + cap + "'. Unset it, or use one of:" + names);
  return best;
}

}  // namespace

const Microkernels& microkernels() {
  static const Microkernels chosen = choose();
  return chosen;
}

}  // namespace pq
