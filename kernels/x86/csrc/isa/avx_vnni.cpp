// Alder Lake and later, without AVX-512.
// Flags: -mavx2 -mfma -mavxvnni
#define PQ_BITS 256
#define PQ_VNNI

#include "../micro/gemm_vnni.h"
#include "../micro/install.h"

namespace pq {

extern const Isa avx2;
extern constinit const Isa avx_vnni{
    .name = "avx_vnni",
    .rank = 20,
    .base = &avx2,
    .needs = {.leaf7_1_eax = 1 << 4},
    .install = install_integer_kernels,
};

}  // namespace pq
