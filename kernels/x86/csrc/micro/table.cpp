// Compiled once per level: PQ_LEVEL names it, and PQ_BITS is its vector width.
// A level with PQ_VNNI holds only the byte products, and takes the rest from the level of its width.
#include "dense.h"
#include "epilogue.h"
#include "gemm.h"
#include "grouped.h"
#include "per_channel.h"
#include "prologue.h"
#include "quantize.h"
#include "rows.h"
#include "winograd.h"

#define PQ_STRINGIFY(name) #name
#define PQ_NAME(level) PQ_STRINGIFY(level)

namespace pq {

extern const Microkernels PQ_LEVEL = {
    .name = PQ_NAME(PQ_LEVEL),
    .vnni = kVnni,
#if defined(PQ_VNNI)
    .multiply = multiply,
    .multiply_registers = multiply_registers,
    .multiply_grouped = multiply_grouped,
    .multiply_grouped_streams = multiply_grouped_streams,
#else
    .pack_rows = pack_rows,
    .multiply = multiply,
    .multiply_streams = multiply_streams,
    .multiply_registers = multiply_registers,
    .depthwise = depthwise,
    .winograd_input = winograd_input,
    .winograd_output = winograd_output,
    .finish = finish,
    .unpack = unpack,
    .center_row = center_row,
    .multiply_grouped = multiply_grouped,
    .multiply_grouped_streams = multiply_grouped_streams,
    .decode = decode,
    .decode_and_multiply = decode_and_multiply,
    .multiply_floats = multiply_dwords<F32>,
    .multiply_pairs = multiply_dwords<I32>,
    .dot_products = dot_products<>,
    .exponentiate = exponentiate,
    .pointwise = pointwise,
    .normalize_row = normalize_row,
    .gate_row = gate_row,
    .quantize_row = quantize_row,
    .max_taps = max_taps,
    .sum_taps = sum_taps,
#endif
};

}  // namespace pq
