// Steps a Mersenne Twister. The standard library's takes as long to skip a number as to draw it.
#pragma once

#include "../sampling.h"

namespace kvpass::KVPASS_VARIANT {

class Twister {
 public:
  explicit Twister(TwisterState& state) : state_(state) {}

  // From 0 to just under 1, out of two words, as torch makes it.
  double uniform() {
    const std::uint64_t high = next() & 0x1fffff;
    return std::int64_t(high << 32 | next()) * 0x1p-53;
  }

  void skip_uniforms(Index count) {
    for (count *= 2; count > kWords - state_.used; renew()) count -= kWords - state_.used;
    state_.used += count;
  }

 private:
  static constexpr int kWords = TwisterState::kWords, kShift = 397;
  static_assert(kWords % kLanes == 0 && sizeof(TwisterState::words) >= 4 * (kWords + kLanes));

  std::uint32_t next() {
    if (state_.used == kWords) renew();
    std::uint32_t y = state_.words[state_.used++];
    y ^= y >> 11;
    y ^= y << 7 & 0x9d2c5680;
    y ^= y << 15 & 0xefc60000;
    return y ^ y >> 18;
  }

  KVPASS_INLINE void twist(int own, int far) {
    std::uint32_t* words = state_.words;
    const Bits a = load_as<Bits>(words + own), b = load_as<Bits>(words + own + 1);
    const Bits mixed = ((a & 0x80000000) | (b & 0x7fffffff)) >> 1 ^ (-(b & 1) & 0x9908b0df);
    const Bits twisted = mixed ^ load_as<Bits>(words + far);
    __builtin_memcpy(words + own, &twisted, sizeof twisted);
  }

  [[gnu::noinline]] void renew() {
    twist(0, kShift);
    // The words are a ring. With the first ones repeated at the end, no vector has to wrap around.
    __builtin_memcpy(state_.words + kWords, state_.words, sizeof(Bits));
    int i = kLanes;
    for (; i + kShift < kWords; i += kLanes) twist(i, i + kShift);
    for (; i < kWords; i += kLanes) twist(i, i + kShift - kWords);
    state_.used = 0;
  }

  TwisterState& state_;
};

}  // namespace kvpass::KVPASS_VARIANT
