// The instructions on the paged KV cache, and on a dense one that the caller keeps.
#pragma once

#include "../operand.h"

namespace kvpass {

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
  bool chunked;       // the window does not slide: it starts at each multiple of its size
  Operand slopes;     // [1, heads]: a score gains its head's times (key's - query's position)
  Operand sinks;      // [1, heads]: the score of one more key, whose value is zero
  Operand value_q;    // [tokens, heads * value_size]: a score gains the product of this and the value
};

// A dense cache is [tokens * kv_heads * length, size]: each of the step's tokens is a sequence's.
// This writes each head's part of x to its row of the number in `place`, if it has such a row. Without a
// place it writes the last row, after the rows in `past`.
struct WriteRow {
  Operand cache, x, place, past;
};

// Each query reads all of its head's rows.
struct DenseAttend {
  Operand out, q, k, v;
  Operand bias;  // [length, 1] or [tokens * length, 1], added to the scores
  Index kv_heads;
  float scale;
};

using AttentionOp = std::variant<StoreKV, SealKV, Attend, WriteRow, DenseAttend>;

}  // namespace kvpass
