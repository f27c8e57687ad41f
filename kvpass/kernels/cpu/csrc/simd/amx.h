// AVX-512 with VNNI and BF16, and AMX's tile registers.
#pragma once

#include "avx512_bf16.h"
#include KVPASS_TILES

namespace kvpass::KVPASS_VARIANT {

// Lane j of v[i] becomes lane i of v[j]. It only moves bits, so a lane may be a pair of bf16 values.
KVPASS_INLINE void transpose(Vec (&v)[kLanes]) {
  Vec quads[kLanes];  // quarter q of quads[4 * i + c] is lane 4 * q + c of v[4 * i] to v[4 * i + 3]
  KVPASS_UNROLL for (int i = 0; i < kLanes; i += 4) {
    const Vec low = _mm512_unpacklo_ps(v[i], v[i + 1]), next_low = _mm512_unpacklo_ps(v[i + 2], v[i + 3]);
    const Vec high = _mm512_unpackhi_ps(v[i], v[i + 1]), next_high = _mm512_unpackhi_ps(v[i + 2], v[i + 3]);
    quads[i] = _mm512_shuffle_ps(low, next_low, 0x44);
    quads[i + 1] = _mm512_shuffle_ps(low, next_low, 0xee);
    quads[i + 2] = _mm512_shuffle_ps(high, next_high, 0x44);
    quads[i + 3] = _mm512_shuffle_ps(high, next_high, 0xee);
  }
  KVPASS_UNROLL for (int c = 0; c < 4; ++c) {
    const Vec even = _mm512_shuffle_f32x4(quads[c], quads[4 + c], 0x88);
    const Vec odd = _mm512_shuffle_f32x4(quads[c], quads[4 + c], 0xdd);
    const Vec next_even = _mm512_shuffle_f32x4(quads[8 + c], quads[12 + c], 0x88);
    const Vec next_odd = _mm512_shuffle_f32x4(quads[8 + c], quads[12 + c], 0xdd);
    v[c] = _mm512_shuffle_f32x4(even, next_even, 0x88);
    v[4 + c] = _mm512_shuffle_f32x4(odd, next_odd, 0x88);
    v[8 + c] = _mm512_shuffle_f32x4(even, next_even, 0xdd);
    v[12 + c] = _mm512_shuffle_f32x4(odd, next_odd, 0xdd);
  }
}

}  // namespace kvpass::KVPASS_VARIANT
