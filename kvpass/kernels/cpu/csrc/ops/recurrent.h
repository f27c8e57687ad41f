// The instructions through which tokens meet in a state. Each takes the rows in the order of the step's
// visits.
#pragma once

#include "../operand.h"

namespace kvpass {

// One layer's states, a block a row: fp32 [heads, rows, columns]. A result has each head's columns.
struct LayerState {
  Operand blocks;
  Index heads, rows, columns;
};

// The state is one head, of the last inputs from the oldest on. out = activation(sum(state * weight) + bias)
struct CausalConv {
  Operand out, x, weight, bias;
  LayerState state;
  Activation activation;
};

// S = exp(gate) S;  S += k (beta (v - k S));  out = q S
// A head has one gate, or one for each row. Neighbouring heads may share their q and k.
struct DeltaRule {
  Operand out, q, k, v, gate, beta;
  LayerState state;
};

// S = exp(dt a) S + b (dt x);  out = c S + skip x
// A head has one dt and one a, or a dt for each column and an a for each element. Neighbours may share b and
// c.
struct SelectiveScan {
  Operand out, x, dt, a, b, c, skip;
  LayerState state;
};

// log[the row's block in the step's logs] = the sources side by side
struct StoreRows {
  std::vector<Operand> sources;
  Operand log;
};

using RecurrentOp = std::variant<CausalConv, DeltaRule, SelectiveScan, StoreRows>;

}  // namespace kvpass
