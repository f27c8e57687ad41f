// One KV head of one sealed block. A value is centre + (code - middle) * step, by its channel.
#pragma once

#include "../sealed_format.h"
#include "tasks.h"

namespace kvpass::KVPASS_VARIANT {

constexpr int kKeys = 0, kValues = 1;
// A step is a float with three bits of fraction. Its rank is those bits and the exponent's.
constexpr int kRankShift = 20;
// A refined channel's second code counts sixteenths of a step.
constexpr float kRefinement = 16;

template <class Code>
constexpr float kMiddle = std::is_same_v<Code, Nibbles> ? 7.5f : 127.5f;

// Calls body(Code{}) with the type that holds codes of this many bits.
template <class Body>
KVPASS_INLINE void with_code(Index bits, Body body) {
  bits == 4 ? body(Nibbles{}) : body(Byte{});
}

KVPASS_INLINE Vec step_of(Ints rank) { return Vec(Bits(rank) << kRankShift); }

struct Record {
  Record(const LayerKV& kv, const SealedFormat& format_, Index block, Index kv_head)
      : format(format_), bytes(row<std::uint8_t>(kv.sealed, block) + kv_head * format.record_bytes) {}

  BF16* centres(int part) const { return reinterpret_cast<BF16*>(bytes + format.centres[part]); }
  std::uint8_t* steps(int part) const { return bytes + format.steps[part]; }
  std::uint8_t& base(int part) const { return bytes[format.base[part]]; }
  std::uint8_t* refined_channels() const { return bytes + format.refined_channels; }

  template <class Code>
  Code* codes(int part) const {
    return reinterpret_cast<Code*>(bytes + format.codes[part]);
  }

  // The steps of the channels from j on, and what a code of zero stands for. Lanes past the last channel
  // hold the record's next bytes, as the codes that follow are longer than a vector.
  struct Channels {
    Vec step, zero;
  };

  template <class Code>
  KVPASS_INLINE Channels channels(int part, Index j) const {
    const Vec step = step_of(load_bytes(steps(part) + j) + 8 * base(part));
    return {step, madd(step, splat(-kMiddle<Code>), load(centres(part) + j))};
  }

  const SealedFormat& format;
  std::uint8_t* bytes;
};

}  // namespace kvpass::KVPASS_VARIANT
