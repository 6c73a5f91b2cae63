// Skylake servers.
// Flags: -mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl
#define PQ_BITS 512
#include <cpuid.h>

#include "../micro/gemm.h"
#include "../micro/install.h"

namespace pq {

extern constinit const Isa avx512{
    .name = "avx512",
    .rank = 30,
    .needs = {.leaf1_ecx = bit_FMA,
              .leaf7_ebx = bit_AVX2 | bit_AVX512BW | bit_AVX512DQ | unsigned(bit_AVX512VL),
              .xcr0 = 0xe6},
    .install = install_all<Microkernels>,
};

}  // namespace pq
