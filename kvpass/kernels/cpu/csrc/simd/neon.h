// NEON as every 64-bit Arm CPU has it.
#pragma once

#include "neon_common.h"

namespace kvpass::KVPASS_VARIANT {

using RoundedDot = FloatDot;

// Two products just fit in 16 bits, as no input is rounded to -128.
KVPASS_INLINE Ints add_byte_products(int8x16_t a, int8x16_t b, Ints sum) {
  return vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}

}  // namespace kvpass::KVPASS_VARIANT

#include "byte_dot_signed.h"
