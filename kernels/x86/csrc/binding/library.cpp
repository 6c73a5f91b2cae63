// The library's entry points.
#include <chrono>

#include "../drivers/statistics.h"
#include "between_layers.h"
#include "cached_attention.h"
#include "calls.h"
#include "floats.h"
#include "grouped.h"
#include "images.h"
#include "indexed.h"
#include "layers.h"
#include "matmul.h"
#include "tape_steps.h"

// Written by entry_points.py from the schemas: two functions for each op, register_ops and Tape::call.
#include "entry_points.inc"

// Registers the ops with torch's dispatcher. AOTInductor packages never call this, so one that carries
// another version of the library can share a process with this one. Returns an error message, or null.
PQ_EXPORT const char* pt2e_quant_register_ops() {
  static std::string message;
  try {
    pq::microkernels();
    using torch::stable::detail::StableLibrary;
    register_ops(*new StableLibrary(StableLibrary::Kind::IMPL, "pt2e_quant_x86", "CPU", __FILE__, __LINE__));
    return nullptr;
  } catch (const std::exception& error) {
    return (message = error.what()).c_str();
  }
}

PQ_EXPORT const char* pt2e_quant_instruction_set() { return pq::microkernels().name; }

PQ_EXPORT void pt2e_quant_free_derived_weights(int64_t first, int64_t second) {
  pq::free_derived_weights({first, second});
}

PQ_EXPORT void pt2e_quant_extremes(const float* values, int64_t size, pq::Extremes* found) {
  *found = pq::extremes(values, size);
}

PQ_EXPORT void pt2e_quant_count_leading_bits(const float* values, int64_t size, int first_bin, int bins,
                                             int64_t* counts) {
  pq::count_leading_bits(values, size, first_bin, bins, counts);
}

// In multiply-adds a second.
PQ_EXPORT double pt2e_quant_byte_multiply_rate() {
  std::atomic<int64_t> done = 0;
  const auto start = std::chrono::steady_clock::now();
  pq::run_on_threads(pq::thread_count(), [&](int) { done += pq::microkernels().multiply_registers(2'000'000); });
  return done / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}
