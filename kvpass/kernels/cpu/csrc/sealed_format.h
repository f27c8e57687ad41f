// Where the fields of a sealed record lie. kernels/sealed.py is the reference for what they mean.
#pragma once

#include "operand.h"

namespace kvpass {

// A refined channel's number is stored in a byte.
constexpr Index kRefinable = 256;

// One record holds one KV head of one block. Each pair of offsets is for keys, then values.
struct SealedFormat {
  SealedFormat(Index bits, Index key_size, Index value_size);

  Index refined;      // key channels that have a second row of codes
  Index key_rows;     // of codes, and at 4 bits padded to whole bytes
  int finer_steps;    // the step that covers a channel's range is tried, and this many that clip it
  bool spares_sinks;  // by moving the values' centres
  float middle;       // the code that stands for a channel's centre
  float refinement;   // a refined channel's second code counts such fractions of its step
  Index centres[2], steps[2], base[2], codes[2];
  Index refined_channels;
  Index record_bytes;
};

}  // namespace kvpass
