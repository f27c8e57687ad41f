// AVX2 with AVX-VNNI, for quantised weights.
#pragma once

#include "avx2_common.h"

namespace kvpass::KVPASS_VARIANT {

struct VnniByteDot : WholeSums {
  static constexpr int kBias = 0;

  static KVPASS_INLINE Ints accumulate(Ints levels, Ints inputs, Ints sum) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(levels), __m256i(inputs)));
  }
};

template <int Largest>
using ByteDot = VnniByteDot;

}  // namespace kvpass::KVPASS_VARIANT
