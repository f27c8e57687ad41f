// Draws the token that torch.multinomial would after transformers' warpers. kernels/sampling.py defines it.
#pragma once

#include <cstdint>
#include <string>

#include "operand.h"

namespace kvpass {

struct Truncation {
  double temperature;
  Index top_k;  // 0 keeps all
  double top_p, min_p;
};

// Of the Mersenne Twister MT19937 (Matsumoto and Nishimura, 1998), which torch's CPU generator is.
struct TwisterState {
  static constexpr int kWords = 624;

  alignas(64) std::uint32_t words[kWords + 16];  // and room for a vector of the first ones again
  int used;                                      // how many of them have been drawn
};

// Scores are searched in runs, of which most are passed over by their largest.
constexpr Index kScoreRun = 64;

// Working memory. Each array has room for the vocabulary and one more run.
struct Candidates {
  std::int32_t* tokens;
  float *scores, *weights, *run_tops;
};

struct SamplingKernels {
  // -1 if a score is NaN or the largest is infinite. Otherwise the twister has moved on by `size` uniforms.
  Index (*draw)(const float* scores, Index size, const Truncation&, TwisterState&, const Candidates&);
  // The first of the largest, or -1 likewise.
  Index (*argmax)(const float* scores, Index size, const Candidates&);
  // Puts up to `most` tokens first in the Candidates, the likeliest first, with their probabilities as
  // weights. Returns how many: none for such scores as above.
  Index (*likeliest)(const float* scores, Index size, Index most, const Candidates&);
  void (*skip)(Index uniforms, TwisterState&);
};

// Those of a variant's instruction set.
const SamplingKernels& find_sampling(const std::string& variant);

}  // namespace kvpass
