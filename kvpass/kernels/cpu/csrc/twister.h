// The Mersenne Twister MT19937 (Matsumoto and Nishimura, 1998), which torch's CPU generator is.
#pragma once

#include <cstdint>
#include <cstring>

namespace kvpass {

// The standard library's takes as long to skip a number as to draw it.
struct Twister {
  static constexpr int kWords = 624;

  std::uint32_t words[kWords];
  int used;  // how many of them have been drawn

  // From 0 to just under 1, out of two words, as torch makes it.
  double uniform() {
    const std::uint64_t high = next() & 0x1fffff;
    return std::int64_t(high << 32 | next()) * 0x1p-53;
  }

  void skip_uniforms(std::int64_t count) {
    for (count *= 2; count > kWords - used; renew()) count -= kWords - used;
    used += count;
  }

 private:
  using Four = std::uint32_t __attribute__((vector_size(16)));
  static constexpr int kShift = 397;

  std::uint32_t next() {
    if (used == kWords) renew();
    std::uint32_t y = words[used++];
    y ^= y >> 11;
    y ^= y << 7 & 0x9d2c5680;
    y ^= y << 15 & 0xefc60000;
    return y ^ y >> 18;
  }

  template <class Words>
  void twist(int own, int following, int far) {
    Words a, b, c;
    std::memcpy(&a, words + own, sizeof a);
    std::memcpy(&b, words + following, sizeof b);
    std::memcpy(&c, words + far, sizeof c);
    c ^= ((a & 0x80000000) | (b & 0x7fffffff)) >> 1 ^ (-(b & 1) & 0x9908b0df);
    std::memcpy(words + own, &c, sizeof c);
  }

  // Those from `first` to `end`, each with the word that lies `distance` from it.
  void twist_run(int first, int end, int distance) {
    const int fours = end - (end - first) % 4;
    for (int i = first; i < fours; i += 4) twist<Four>(i, i + 1, i + distance);
    for (int i = fours; i < end; ++i) twist<std::uint32_t>(i, i + 1, i + distance);
  }

  void renew() {
    twist_run(0, kWords - kShift, kShift);
    twist_run(kWords - kShift, kWords - 1, kShift - kWords);
    twist<std::uint32_t>(kWords - 1, 0, kShift - 1);
    used = 0;
  }
};

}  // namespace kvpass
