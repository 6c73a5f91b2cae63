// Fills a table with the microkernels, as a file in isa/ compiles them. That file includes its GEMM kernel first.
#pragma once

#include "arithmetic.h"
#include "attention.h"
#include "blocked_attention.h"
#include "ceiling.h"
#include "copying.h"
#include "dense.h"
#include "depthwise_lines.h"
#include "epilogue.h"
#include "grouped.h"
#include "grouped_floats.h"
#include "grouped_gemm.h"
#include "per_channel.h"
#include "prologue.h"
#include "quantize.h"
#include "resizing.h"
#include "winograd.h"

namespace pq {
namespace {

// Those that multiply integers. Better instructions for that change nothing else.
void install_integer_kernels(Microkernels& table) {
  table.gemm = kGemm;
  table.attention = attention_kernel<Int16>(48, 4, kMostBlockKeys, multiply_dwords<I32>);
  table.panels_at_once = kPanelsInRegisters;
  table.multiply_registers = multiply_registers;
  table.multiply_grouped = multiply_grouped;
  table.multiply_grouped_streams = multiply_grouped_streams;
  table.multiply_pairs = multiply_dwords<I32>;
  table.multiply_cached[0] = multiply_dwords<I32, int16_t, true>;
  table.multiply_cached[1] = multiply_dwords<I32, int32_t, true>;
  table.depthwise_lines = depthwise_lines;
  table.depthwise_lines_to_bytes = depthwise_lines_to_bytes;
}

// A template, so that an ISA with a base does not compile these again.
template <class Table>
void install_all(Table& table) {
  install_integer_kernels(table);
  table.depthwise = depthwise;
  table.winograd_input = winograd_input;
  table.winograd_output = winograd_output;
  table.finish = finish;
  table.finish_rows = finish_rows;
  table.unpack = unpack;
  table.center_row = center_row;
  table.quantize_blocks = quantize_blocks;
  table.decode = decode;
  table.decode_and_multiply = decode_and_multiply;
  table.multiply_floats = multiply_dwords<F32>;
  table.dot_products = dot_products<>;
  table.transpose_panel = transpose_panel;
  table.exponentiate = exponentiate;
  table.multiply_cached[2] = multiply_dwords<F32, int32_t, true>;
  table.rotate_head = rotate_head;
  table.round_head = round_head;
  table.weigh_scores = weigh_scores;
  table.join_partials = join_partials;
  table.pointwise = pointwise;
  table.arithmetic = arithmetic;
  table.sum_columns = sum_columns;
  table.normalize_rows = normalize_rows;
  table.gate_row = gate_row;
  table.quantize_rows = quantize_rows;
  table.quantize_words = quantize_words;
  table.round_to_words = round_to_words;
  table.copy_runs = copy_runs;
  table.transpose = transpose;
  table.interleave_planes = interleave_planes;
  table.widen = widen;
  table.stretch_line = stretch_line;
  table.blend_lines = blend_lines;
  table.blend_corners = blend_corners;
  table.moments = moments;
  table.softmax_columns = softmax_columns;
  table.max_taps = max_taps;
  table.sum_taps = sum_taps;
  table.pool_floats = pool_floats;
}

}  // namespace
}  // namespace pq
