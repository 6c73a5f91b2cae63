// Any CPU, through the compiler's vector extension.
#define PQ_BITS 128

#include "../micro/gemm.h"
#include "../micro/install.h"

namespace pq {

extern constinit const Isa portable{
    .name = "portable",
    .rank = 0,
    .install = install_all<Microkernels>,
};

}  // namespace pq
