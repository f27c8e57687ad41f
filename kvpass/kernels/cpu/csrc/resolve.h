// The one place where shapes and indices are checked: kernels trust only what has passed here.
#pragma once

#include "step.h"

namespace kvpass {

// A matrix whose rows are contiguous, or a packed one.
struct Slot {
  void* data = nullptr;
  DType dtype = DType::f32;
  Index rows = 0, columns = 0, stride = 0;
  Packing packing;
};

// `rows` rows from `first_row` on, of the packed matrix in `bytes`. Throws unless they are all there.
Slot packed_slot(const Slot& bytes, Packing packing, Index first_row, Index rows);

// Points the operands into their slots. Throws std::invalid_argument if running the instruction on
// `rows` tokens of this step would touch memory outside them.
void resolve(Instruction& instruction, const std::vector<Slot>& slots, const Step& step, Index rows);

}  // namespace kvpass
