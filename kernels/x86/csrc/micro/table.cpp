// Compiled once per level: PQ_LEVEL names it, and PQ_BITS is its vector width.
// A level with PQ_VNNI writes only its integer products, over the table of the plain level of its width.
#include "ceiling.h"
#include "dense.h"
#include "depthwise_lines.h"
#include "epilogue.h"
#include "grouped.h"
#include "per_channel.h"
#include "prologue.h"
#include "quantize.h"
#include "winograd.h"

#if defined(PQ_VNNI)
#include "gemm_vnni.h"
#else
#include "gemm.h"
#include "rows.h"
#endif

namespace pq {

void PQ_LEVEL(Microkernels& table) {
  table.vnni = kVnni;
  table.panels_at_once = kPanelsInRegisters;
  table.multiply = multiply;
  table.multiply_streams = multiply_streams;
  table.multiply_registers = multiply_registers;
  table.multiply_grouped = multiply_grouped;
  table.multiply_grouped_streams = multiply_grouped_streams;
  table.multiply_pairs = multiply_dwords<I32>;
  table.depthwise_lines = depthwise_lines;
  table.depthwise_lines_to_bytes = depthwise_lines_to_bytes;
#if defined(PQ_VNNI)
  table.multiply_to_bytes = multiply_to_bytes;
#else
  table.pack_rows = pack_rows;
  table.depthwise = depthwise;
  table.winograd_input = winograd_input;
  table.winograd_output = winograd_output;
  table.finish = finish;
  table.finish_rows = finish_rows;
  table.unpack = unpack;
  table.center_row = center_row;
  table.decode = decode;
  table.decode_and_multiply = decode_and_multiply;
  table.multiply_floats = multiply_dwords<F32>;
  table.dot_products = dot_products<>;
  table.transpose_panel = transpose_panel;
  table.exponentiate = exponentiate;
  table.pointwise = pointwise;
  table.normalize_row = normalize_row;
  table.gate_row = gate_row;
  table.quantize_row = quantize_row;
  table.max_taps = max_taps;
  table.sum_taps = sum_taps;
#endif
}

}  // namespace pq
