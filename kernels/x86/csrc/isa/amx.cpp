// Sapphire Rapids and later. The tile instructions are written in assembly, so they need no flag.
// Flags: -mavx2 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mprfchw
#define PQ_BITS 512
#define PQ_VNNI

#include "../micro/amx_gemm.h"
#include "../micro/amx_grouped.h"
#include "../micro/amx_words.h"

namespace pq {
namespace {

constexpr AmxKernels kAmx{
    .is_emulated = kEmulatesTiles,
    .multiply = multiply_on_tiles,
    .multiply_grouped = multiply_grouped_on_tiles,
    .split_panels = split_panels,
    .multiply_split = multiply_split,
    .keep_tiles = keep_tiles,
};

void install(Microkernels& table) { table.amx = &kAmx; }

}  // namespace

extern const Isa avx512_vnni;
extern constinit const Isa amx{
    .name = "amx",
    .rank = 50,
    .base = &avx512_vnni,
    .needs = kEmulatesTiles ? CpuFeatures{} : CpuFeatures{.leaf7_edx = 3 << 24, .xcr0 = 3 << 17},
    .install = install,
    .starts = [](const Microkernels& table) { return request_tiles() && amx_agrees_with_vnni(table); },
};

}  // namespace pq
