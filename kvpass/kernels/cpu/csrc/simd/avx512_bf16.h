// AVX-512 with VNNI and BF16: a bf16 model multiplies pairs of bf16 values and sums in fp32.
#pragma once

#include "avx512_common.h"
#include "byte_dot_vnni.h"

namespace kvpass::KVPASS_VARIANT {

struct RoundedDot {
  using Element = BF16;
  using Register = __m512bh;
  static constexpr int kStep = 2 * kLanes;

  static KVPASS_INLINE Register read(const BF16* p) {
    Register pairs;
    __builtin_memcpy(&pairs, p, sizeof pairs);
    return pairs;
  }
  static KVPASS_INLINE Register read(const float* p) {
    return _mm512_cvtne2ps_pbh(load(p + kLanes), load(p));
  }
  static KVPASS_INLINE Vec accumulate(Register a, Register b, Vec sum) { return _mm512_dpbf16_ps(sum, a, b); }
};

}  // namespace kvpass::KVPASS_VARIANT
