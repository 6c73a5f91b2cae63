// Chooses the table of microkernels by CPUID.
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "microkernels.h"

namespace pq {

extern const Microkernels portable, avx2, avx512;

namespace {

struct Level {
  const Microkernels& table;
  bool supported;
};

// In order of preference, the best last.
std::vector<Level> levels() {
#if defined(__x86_64__)
#if defined(PQ_EMULATE)
#define PQ_SUPPORTS(feature) (__builtin_cpu_supports("avx2") != 0)
#else
#define PQ_SUPPORTS(feature) (__builtin_cpu_supports(feature) != 0)
#endif
  const bool has_avx2 = PQ_SUPPORTS("avx2") && PQ_SUPPORTS("fma");
  const bool has_avx512 = has_avx2 && PQ_SUPPORTS("avx512bw") && PQ_SUPPORTS("avx512dq") && PQ_SUPPORTS("avx512vl");
  return {{portable, true}, {avx2, has_avx2}, {avx512, has_avx512}};
#else
  return {{portable, true}};
#endif
}

const Microkernels& choose() {
  const char* variable = std::getenv("PT2E_QUANT_ISA");
  const std::string cap = variable ? variable : "";
  const Microkernels* best = nullptr;
  std::string names;
  for (const Level& level : levels()) {
    if (level.supported) best = &level.table;
    if (cap == level.table.name) return *best;
    names += std::string(" ") + level.table.name;
  }
  if (!cap.empty()) throw std::invalid_argument("PT2E_QUANT_ISA is '" + cap + "'. Unset it, or use one of:" + names);
  return *best;
}

}  // namespace

const Microkernels& microkernels() {
  static const Microkernels& chosen = choose();
  return chosen;
}

}  // namespace pq
