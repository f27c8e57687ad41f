// Products of bytes with AVX-512 VNNI: four to a lane in one instruction.
#pragma once

namespace kvpass::KVPASS_VARIANT {

struct VnniByteDot : WholeSums {
  static constexpr int kBias = 0;

  static KVPASS_INLINE Ints accumulate(Ints levels, Ints inputs, Ints sum) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(levels), __m512i(inputs)));
  }
};

template <int Largest>
using ByteDot = VnniByteDot;

}  // namespace kvpass::KVPASS_VARIANT
