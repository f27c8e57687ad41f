#pragma once

#include "operand.h"

namespace kvpass {

// A matrix whose rows are contiguous, or a packed one.
struct Var {
  void* data = nullptr;
  DType dtype = DType::f32;
  Index rows = 0, columns = 0, stride = 0;
  Packing packing;
};

// `rows` rows from `first_row` on, of the packed matrix in `bytes`. Throws unless they are all there.
Var packed_var(const Var& bytes, Packing packing, Index first_row, Index rows);

}  // namespace kvpass
