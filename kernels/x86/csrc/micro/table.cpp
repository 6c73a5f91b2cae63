// Compiled once per level: PQ_LEVEL names it, and PQ_BITS is its vector width.
#include "epilogue.h"
#include "gemm.h"
#include "quantize.h"
#include "windows.h"

#define PQ_STRINGIFY(name) #name
#define PQ_NAME(level) PQ_STRINGIFY(level)

namespace pq {

extern const Microkernels PQ_LEVEL = {
    .name = PQ_NAME(PQ_LEVEL),
    .find_peaks = find_peaks,
    .multiply = multiply,
    .depthwise = depthwise,
    .finish = finish,
    .pointwise = pointwise,
    .quantize_row = quantize_row,
    .max_taps = max_taps,
    .sum_taps = sum_taps,
};

}  // namespace pq
