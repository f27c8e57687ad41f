// Products of bytes on Arm, which multiplies signed bytes by signed ones.
// Its includer defines add_byte_products.
#pragma once

namespace kvpass::KVPASS_VARIANT {

// Levels that a signed byte cannot hold are centred.
template <bool Centred>
struct SignedByteDot : WholeSums {
  static constexpr int kBias = Centred ? 128 : 0;

  static KVPASS_INLINE Ints accumulate(Ints levels, Ints inputs, Ints sum) {
    if constexpr (Centred) levels ^= std::int32_t(0x80808080);
    return add_byte_products(int8x16_t(levels), int8x16_t(inputs), sum);
  }
};

template <int Largest>
using ByteDot = SignedByteDot<(Largest > 127)>;

}  // namespace kvpass::KVPASS_VARIANT
