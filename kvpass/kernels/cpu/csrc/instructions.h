// What the executor runs. An instruction names its operands by var; resolve() checks them against
// the bound tensors before every run, and fills in the pointers that the kernels read.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "packing.h"

namespace kvpass {

// Positions in one block of the KV pool.
constexpr Index kBlockSize = 64;

enum class DType { f32, bf16, f16, u8, packed };
enum class Activation { identity, relu, relu_squared, silu, gelu, gelu_tanh, quick_gelu, sigmoid, tanh };
enum class Operation { add, sub, mul, div };

// Columns [offset, offset + width) of the matrix in a var. A negative var is an absent operand.
struct Operand {
  Index var = -1;
  Index offset = 0;
  Index width = 0;

  void* data = nullptr;
  DType dtype = DType::f32;
  Index rows = 0;
  Index stride = 0;  // in elements; 0 where one row serves every token
  const Packing* packing = nullptr;
};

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

// out = the sum of x's runs of out.width columns, each times its share
struct Mix {
  Operand out, x, shares;
};

// These four act on each run of `size` columns of x.
struct Softmax {
  Operand out, x;
  Index size;
};

struct SumRuns {
  Operand out, x;
  Index size;
};

// The places of a run's largest values, from the largest down. Of equal ones the first comes first.
struct TopPlaces {
  Operand out, x;
  Index size;
};

// A run's values at its own run of `places`, and NaN for a place that it does not have.
struct Take {
  Operand out, x, places;
  Index size;
};

// Rotates each row of x, and writes its codes and, to `out`, its groups' scales.
struct RoundWeights {
  Operand out, codes, x;
  Packing packing;
};

// RMS norm of each run of `size` columns; layer norm if centred.
struct Norm {
  Operand out, x, weight, bias;
  Index size;
  float eps;
  bool centred;
};

struct Activate {
  Operand out, x;
  Activation activation;
};

struct Arithmetic {
  Operand out, x, y;
  Operation operation;
};

// out = (the sources side by side)[:, columns]
struct Gather {
  Operand out;
  std::vector<Operand> sources;
  std::vector<Index> columns;
};

// out = x[the step's wanted rows]
struct SelectRows {
  Operand out, x;
};

// In each head, y[j] = x[first[j]] * cos[j] + x[second[j]] * sin[j]. Absent if cos is.
struct Rotary {
  Operand cos, sin;
  std::vector<Index> first, second;
  bool is_in_runs = false;  // each 16 columns have their inputs side by side
};

// One layer of the pool, a block a row: keys as [kv_heads, key_size, kBlockSize] and values as
// [kv_heads, kBlockSize, value_size], so that attention only ever sums across rows of a tile.
struct LayerKV {
  Operand keys, values;
  Index kv_heads, key_size, value_size;
  // If `bits` is not 0: sealed blocks, as [kv_heads] records. A query reads these between its sequence's
  // first block and its own.
  Operand sealed;
  Index bits;
  Index group;  // of layers that share block tables
};

// Rotates the step's keys, and writes keys and values to their slots.
struct StoreKV {
  Operand k, v;
  Rotary rotary;
  LayerKV kv;
};

// Quantises each block whose last position is in the step, but for a sequence's first.
struct SealKV {
  LayerKV kv;
};

// Each query reads its sequence's positions up to its own: the last `window` of them, or all if 0.
// A block that lies wholly behind the window is never read.
struct Attend {
  Operand out, q;
  Rotary rotary;
  LayerKV kv;
  Operand bias;  // [tokens, positions], added to the scores
  Index heads, window;
  float scale, softcap;
  bool round_inputs;  // queries and weights may be rounded to the KV's type
};

using Instruction =
    std::variant<Embedding, Linear, ExpertLinear, Mix, Softmax, SumRuns, TopPlaces, Take, RoundWeights, Norm,
                 Activate, Arithmetic, Gather, SelectRows, StoreKV, SealKV, Attend>;

}  // namespace kvpass
