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

// Each writes its level's microkernels to a table, and may run only on a CPU that supports the level.
using Install = void(Microkernels& table);
Install portable, avx2, avx_vnni, avx512, avx512_vnni;

namespace {

struct Level {
  const char* name;
  bool supported;
  std::vector<Install*> layers;
};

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
  return {{"portable", true, {portable}},
          {"avx2", has_avx2, {avx2}},
          {"avx_vnni", has_avx2 && (kEmulated || (eax >> 4 & 1)), {avx2, avx_vnni}},
          {"avx512", has_avx512, {avx512}},
          {"avx512_vnni", has_avx512 && PQ_SUPPORTS("avx512vnni"), {avx512, avx512_vnni}}};
#else
  return {{"portable", true, {portable}}};
#endif
}

Microkernels choose() {
  const char* variable = std::getenv("PT2E_QUANT_ISA");
  const std::string cap = variable ? variable : "";
  Microkernels best{};
  std::string names;
  for (const Level& level : levels()) {
    if (level.supported) {
      best.name = level.name;
      for (Install* install : level.layers) install(best);
    }
    if (cap == level.name) return best;
    names += std::string(" ") + level.name;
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
