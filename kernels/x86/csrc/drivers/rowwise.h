// Small float ops on tensors of any strides, for what is left between the kernels of a decoder's step.
#pragma once

#include <string_view>

#include "../microkernels.h"

namespace pq {

// calls.py has the same structures.
struct Rowwise {
  static constexpr int kMostAxes = 6;
  enum class Type : int64_t { kFloat, kBfloat16, kInt64 };

  struct Operand {
    void* data;
    Type type;
    int64_t size, stride;        // of a row
    int64_t strides[kMostAxes];  // from row to row
  };

  int64_t axes, sizes[kMostAxes];  // along which the rows lie
  Operand output, a, b;
};

struct RowOperands {
  float* output;  // may be `a` itself, if the function treats each element alone
  const float *a, *b;
  int64_t outputs, size;  // the sizes of the output's row, and of a's
};

using RowFunction = void (*)(const RowOperands& row);

// Returns null for an unknown name.
RowFunction row_function_named(std::string_view name);

void rowwise(RowFunction function, const Rowwise& operands);

// Rows of a plain table, of any type.
struct Gather {
  char* output;
  const char* table;
  const int64_t* indices;
  int64_t count, rows, row_bytes;
  int64_t wraps;  // whether a negative index counts from the end
};

// Throws std::out_of_range for an index that the table lacks.
void gather(const Gather& operands);

}  // namespace pq
