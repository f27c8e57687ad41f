// One KV head of one sealed block. A value is centre + (code - middle) * step, by its channel.
#pragma once

#include "../ops/attention.h"
#include "../sealed_format.h"
#include "tasks.h"

namespace kvpass::KVPASS_VARIANT {

constexpr int kKeys = 0, kValues = 1;
// A step is a float with three bits of fraction. Its rank is those bits and the exponent's.
constexpr int kRankShift = 20;

// Calls body(Code{}) with the type that attention reads codes of this many bits as.
template <class Body>
KVPASS_INLINE void with_code(Index bits, Body body) {
  bits == 4 ? body(Nibbles{}) : body(Byte{});
}

KVPASS_INLINE Vec step_of(Ints rank) { return Vec(Bits(rank) << kRankShift); }

// A column's codes are a stream of bits down the lines of bytes. This gives each code a byte of its own.
inline void spread_codes(const std::uint8_t* lines, int bits, Index rows, Index columns, std::uint8_t* out) {
  for (Index row = 0; row < rows; ++row, out += columns) {
    const int at = row * bits % 8, in_first = lesser(bits, 8 - at);
    const std::uint8_t* first = lines + row * bits / 8 * columns;
    const std::uint8_t* second = in_first < bits ? first + columns : first;
    const std::uint32_t low = 0x01010101u * ((1u << in_first) - 1),
                        high = 0x01010101u * ((1u << bits) - 1) - low;
    const auto code = [&](auto a, auto b) { return (a >> at & low) | (b << in_first & high); };
    Index j = 0;
    for (; j + Index(sizeof(Bits)) <= columns; j += sizeof(Bits)) {
      const Bits codes = code(load_as<Bits>(first + j), load_as<Bits>(second + j));
      __builtin_memcpy(out + j, &codes, sizeof codes);
    }
    for (; j < columns; ++j) out[j] = code(std::uint32_t(first[j]), std::uint32_t(second[j]));
  }
}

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

  KVPASS_INLINE Channels channels(int part, Index j) const {
    const Vec step = step_of(load_bytes(steps(part) + j) + 8 * base(part));
    return {step, madd(step, splat(-format.middle), load(centres(part) + j))};
  }

  const SealedFormat& format;
  std::uint8_t* bytes;
};

}  // namespace kvpass::KVPASS_VARIANT
