// The instructions that read weight matrices.
#pragma once

#include "../operand.h"

namespace kvpass {

// out = table[token id], or table[the token's row of the position table]
struct Embedding {
  Operand out, table;
  bool by_position;
};

// out = activation(x @ weights^T + bias) + residual, the weights' outputs side by side.
// If gated, there are two weights and out = activation(first) * second + residual.
struct Linear {
  Operand out, x;
  std::vector<Operand> weights;
  Operand bias, residual;
  Activation activation;
  bool gated;
  bool round_inputs;  // x may be rounded to bf16 where that is faster
};

// The linear's one weight, and its bias, hold the rows of one expert after another: if it is gated, an
// expert's gate and then its up. For each expert that a token has `chosen`, `out` has a result and `x` may
// have an input, side by side. A choice that is no expert's number yields zeros.
struct ExpertLinear {
  Linear linear;
  Operand chosen;
  Index experts;
};

// Rounds each row of x into the packed matrix, whose input factors are set. `out` gets its groups' scales.
struct RoundWeights {
  Operand out, matrix, x;
  bool is_quick;  // it tries only the likeliest few scales
};

using ProductsOp = std::variant<Embedding, Linear, ExpertLinear, RoundWeights>;

}  // namespace kvpass
