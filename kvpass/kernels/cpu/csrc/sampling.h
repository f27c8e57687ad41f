// Draws the token that torch.multinomial would after transformers' warpers. kernels/sampling.py defines it.
#pragma once

#include "instructions.h"
#include "twister.h"

namespace kvpass {

struct Truncation {
  double temperature;
  Index top_k;  // 0 keeps all
  double top_p, min_p;
};

// -1 if a score is NaN or the largest is infinite. Otherwise the twister has moved on by `size` uniforms.
Index draw(const float* scores, Index size, const Truncation&, Twister&);

}  // namespace kvpass
