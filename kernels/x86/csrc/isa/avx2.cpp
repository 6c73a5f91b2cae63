// Haswell, Zen and later.
// Flags: -mavx2 -mfma
#define PQ_BITS 256
#include <cpuid.h>

#include "../micro/gemm.h"
#include "../micro/install.h"

namespace pq {

extern constinit const Isa avx2{
    .name = "avx2",
    .rank = 10,
    .needs = {.leaf1_ecx = bit_FMA, .leaf7_ebx = bit_AVX2, .xcr0 = 0x06},
    .install = install_all<Microkernels>,
};

}  // namespace pq
