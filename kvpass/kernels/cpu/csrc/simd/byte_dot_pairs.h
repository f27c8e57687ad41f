// Products of bytes on x86 without VNNI, where they are summed in pairs that saturate at 16 bits.
// Its includer defines add_byte_pairs, add_short_pairs, magnitudes and with_signs_of.
#pragma once

namespace kvpass::KVPASS_VARIANT {

using Shorts = std::int16_t __attribute__((vector_size(sizeof(Vec))));

// A chunk's products with levels this small fit in 16 bits, so they are widened only once.
struct ShortByteDot {
  static constexpr int kBias = 0;

  static KVPASS_INLINE Ints start(std::int32_t) { return Ints{}; }
  static KVPASS_INLINE Ints accumulate(Ints levels, Ints inputs, Ints sum) {
    return Ints(Shorts(sum) + Shorts(add_byte_pairs(levels, inputs)));
  }
  static KVPASS_INLINE Ints total(Ints sum, std::int32_t first) { return add_short_pairs(sum) + first; }
};

struct PairedByteDot : WholeSums {
  static constexpr int kBias = 0;

  static KVPASS_INLINE Ints accumulate(Ints levels, Ints inputs, Ints sum) {
    return sum + add_short_pairs(add_byte_pairs(levels, inputs));
  }
};

// Whole bytes would saturate, so they are centred, and hand their signs to the inputs.
struct SignedByteDot : WholeSums {
  static constexpr int kBias = 128;

  static KVPASS_INLINE Ints accumulate(Ints levels, Ints inputs, Ints sum) {
    const Ints centred = levels ^ std::int32_t(0x80808080);
    return PairedByteDot::accumulate(magnitudes(centred), with_signs_of(inputs, centred), sum);
  }
};

template <int Largest>
using ByteDot = std::conditional_t<Largest <= 15, ShortByteDot,
                                   std::conditional_t<Largest <= 127, PairedByteDot, SignedByteDot>>;

}  // namespace kvpass::KVPASS_VARIANT
