// AVX-512 without the BF16 and VNNI extensions.
#pragma once

#include "avx512_common.h"

namespace kvpass::KVPASS_VARIANT {

using RoundedDot = FloatDot;

KVPASS_INLINE Ints add_byte_pairs(Ints a, Ints b) {
  return Ints(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}
KVPASS_INLINE Ints add_short_pairs(Ints x) {
  return Ints(_mm512_madd_epi16(__m512i(x), __m512i(Ints{} + 0x00010001)));
}

KVPASS_INLINE Ints with_signs_of(Ints x, Ints signs) {
  return Ints(_mm512_mask_sub_epi8(__m512i(x), _mm512_movepi8_mask(__m512i(signs)), __m512i{}, __m512i(x)));
}
KVPASS_INLINE Ints magnitudes(Ints x) { return with_signs_of(x, x); }

}  // namespace kvpass::KVPASS_VARIANT

#include "byte_dot_pairs.h"
