// Products of bytes with Arm's dot product extension: four to a lane in one instruction.
#pragma once

namespace kvpass::KVPASS_VARIANT {
KVPASS_INLINE Ints add_byte_products(int8x16_t a, int8x16_t b, Ints sum) { return vdotq_s32(sum, a, b); }
}  // namespace kvpass::KVPASS_VARIANT

#include "byte_dot_signed.h"
