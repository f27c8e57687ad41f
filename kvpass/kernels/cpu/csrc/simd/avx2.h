// AVX2 without VNNI.
#pragma once

#include "avx2_common.h"

namespace kvpass::KVPASS_VARIANT {

KVPASS_INLINE Ints add_byte_pairs(Ints a, Ints b) {
  return Ints(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}
KVPASS_INLINE Ints add_short_pairs(Ints x) {
  return Ints(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1)));
}
KVPASS_INLINE Ints magnitudes(Ints x) { return Ints(_mm256_abs_epi8(__m256i(x))); }
KVPASS_INLINE Ints with_signs_of(Ints x, Ints signs) {
  return Ints(_mm256_sign_epi8(__m256i(x), __m256i(signs)));
}

}  // namespace kvpass::KVPASS_VARIANT

#include "byte_dot_pairs.h"
