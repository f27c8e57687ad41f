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

  // Pairs up two rows' columns. The first four of each eight go to pairs[0], and the others to pairs[1].
  static KVPASS_INLINE void interleave(Register a, Register b, Register* pairs) {
    pairs[0] = in_register(Register(_mm512_unpacklo_epi16(__m512i(a), __m512i(b))));
    pairs[1] = in_register(Register(_mm512_unpackhi_epi16(__m512i(a), __m512i(b))));
  }
  // The first or the second half of the columns, from the two sums of such pairs.
  static KVPASS_INLINE Vec in_order(Vec a, Vec b, int half) {
    const Ints lanes = Ints{0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23} + 8 * half;
    return _mm512_permutex2var_ps(a, __m512i(lanes), b);
  }
};

template <>
inline constexpr bool kMultipliesPairs<RoundedDot> = true;

}  // namespace kvpass::KVPASS_VARIANT
