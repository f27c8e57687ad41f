// NEON with the dot product and BF16 extensions: a bf16 model multiplies bf16 values and sums in fp32.
#pragma once

#include "neon_common.h"
#include "byte_dot_sdot.h"

namespace kvpass::KVPASS_VARIANT {

struct RoundedDot {
  using Element = BF16;
  using Register = bfloat16x8_t;
  static constexpr int kStep = 2 * kLanes;

  static KVPASS_INLINE Register read(const BF16* p) { return load_as<Register>(p); }
  static KVPASS_INLINE Register read(const float* p) {
    return vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(load(p)), load(p + kLanes));
  }
  // Two fused multiply-adds of fp32. BFDOT is one instruction, but it rounds its sums to odd, not to nearest.
  static KVPASS_INLINE Vec accumulate(Register a, Register b, Vec sum) {
    return vbfmlaltq_f32(vbfmlalbq_f32(sum, a, b), a, b);
  }
};

}  // namespace kvpass::KVPASS_VARIANT
