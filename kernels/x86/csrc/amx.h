// The microkernels that multiply on AMX tiles, and what they share with their drivers.
#pragma once

#include "microkernels.h"

namespace pq {

constexpr int kAmxRows = 16;   // of a tile register
constexpr int kAmxBytes = 64;  // of one of its rows
constexpr int kMostSweepSpans = 4;
constexpr int kMostAmxDepth = 32'767;  // so that a 128th of a sum of weights fits in 16 bits

// The part of the summed axis that one tile instruction takes.
struct AmxStep {
  int64_t offset;         // of its bytes in a row
  const int8_t* weights;  // of the first panel, laid out as in Panels
  int64_t panel_bytes;    // from one panel's weights to the next's
};

// Up to kTileColumns adjacent columns of the output.
struct AmxSpan {
  int64_t offset;  // of its group's bytes in a row
  int64_t panel, column;
  int columns;
  const void* next;  // memory that later work reads, and that is fetched meanwhile
  int64_t next_bytes;
};

// Tiles of kAmxRows rows of uint8, times int8 weights. Every row is readable for every step, even if it has no output.
struct AmxProduct {
  const uint8_t* const* tiles;  // the first row of each
  int64_t tile_count, stride;
  int64_t first_output;
  const int32_t* outputs;  // for each row, which row of the output after the first it gives, or -1
  int32_t zero_point;
  const RowQParams* qparams;  // null if static, and otherwise indexed by `outputs`

  const AmxStep* steps;
  int64_t step_count;
  int step_bytes;  // a multiple of 4, up to kAmxBytes
  const int32_t* weight_sums;
  const float *scales, *bias;
  int sweep_spans = 1;  // that each strip of rows meets before the next strip begins
};

constexpr int kStepPairs = kAmxBytes / 2;  // of words, whose low or high bytes fill a row of a tile
constexpr int kMostWordSteps = 4;
constexpr int kSplitDwords = kStepPairs * kPanel;  // of one step of a panel of words

// Each configures the calling thread's tiles, and leaves them as it found them.
struct AmxKernels {
  bool is_emulated;  // then it takes even the layers that it would slow down, so that small tests reach it
  void (*multiply)(const AmxProduct& product, const AmxSpan* spans, int64_t count, const Epilogue& epilogue);
  // As in Microkernels, but `sums` has room for whole bands.
  void (*multiply_grouped)(const GroupedRows& rows, const GroupedPanel* panels, int count, int following, float* sums);
  // Together they do multiply_pairs, for up to kMostWordSteps steps. The first splits `b` into bytes, as [panel][step].
  void (*split_panels)(Dwords b, GemmSize size, int32_t* output);
  void (*multiply_split)(Dwords a, Dwords b, GemmSize size, int32_t* output, int64_t output_stride);
  // Runs `body` with the tiles configured for products of words, which saves each of those 200 cycles.
  void (*keep_tiles)(void (*body)(void*), void* argument);
};

// Runs each on a few shapes, and warns unless the other microkernels of the table give the same results.
bool amx_agrees_with_vnni(const Microkernels& table);

}  // namespace pq
