// The vector layer for any CPU, in the compiler's own vectors of 4 floats.
#pragma once

#include "stored.h"

namespace kvpass::KVPASS_VARIANT {

constexpr int kLanes = 4;
constexpr int kAccumulators = 12;
// A linear's register tile: weight rows by tokens.
constexpr int kTileRows = 3, kTileTokens = 3;
// The same for packed weights: vectors of rows by tokens.
constexpr int kPackedVectors = 4, kPackedTokens = 2;
// About so many of their products hide what a loop costs.
constexpr int kUnrolledProducts = 4;
// The most bytes of one token's input in a slab, so that a tile's inputs stay in the L1 cache.
constexpr int kSlabBytes = 4096;

using Vec = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));
using Words = std::uint32_t __attribute__((vector_size(16)));
using Halves = std::uint16_t __attribute__((vector_size(8)));

KVPASS_INLINE Vec splat(float x) { return Vec{x, x, x, x}; }
KVPASS_INLINE Vec madd(Vec a, Vec b, Vec c) { return a * b + c; }

template <class Register>
KVPASS_INLINE Register in_register(Register x) {
  return x;
}

KVPASS_INLINE Words load_halves(const void* p) {
  Halves halves;
  __builtin_memcpy(&halves, p, sizeof halves);
  return __builtin_convertvector(halves, Words);
}

KVPASS_INLINE Ints load_bytes(const void* p) {
  std::int32_t word;
  __builtin_memcpy(&word, p, sizeof word);
  return Ints{word, word >> 8, word >> 16, word >> 24} & 0xff;
}

// The low byte of each lane.
KVPASS_INLINE void store_bytes(void* p, Ints x) {
  KVPASS_UNROLL for (int i = 0; i < kLanes; ++i) static_cast<std::uint8_t*>(p)[i] = x[i];
}

// Each byte of `codes`, which is below 16, picks a byte of `table`.
[[gnu::noinline]] inline Ints look_up(Ints table, Ints codes) {
  using Sixteen = std::uint8_t __attribute__((vector_size(16)));
  Sixteen found;
  KVPASS_UNROLL for (int i = 0; i < 16; ++i) found[i] = Sixteen(table)[Sixteen(codes)[i] & 15];
  return Ints(found);
}

KVPASS_INLINE Vec load(const BF16* p) { return Vec(load_halves(p) << 16); }

// fp16's exponent bias is 112 less than fp32's, and its fraction 13 bits shorter.
constexpr std::uint32_t kF16Rebias = 112u << 23;

KVPASS_INLINE Vec load(const F16* p) {
  const Words half = load_halves(p), magnitude = half & 0x7fff;
  const Words normal = (magnitude << 13) + kF16Rebias;
  // A subnormal counts units of 2^-24, which is also the spacing of the floats above 0.5.
  const Words subnormal = Words(Vec(magnitude | Words(splat(0.5f))) - 0.5f);
  const Words widened = magnitude < 0x0400 ? subnormal : magnitude < 0x7c00 ? normal : normal + kF16Rebias;
  return Vec(widened | (half & 0x8000) << 16);
}

KVPASS_INLINE void store(F16* p, Vec x) {
  const Words magnitude = Words(x) & 0x7fffffff;
  const Words normal = (magnitude - kF16Rebias + 0x0fff + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = Words(Vec(magnitude) + 0.5f) - Words(splat(0.5f));
  const Words not_finite = 0x7c00 | (Words(magnitude > 0x7f800000) & 0x0200);
  const Words narrowed = Vec(magnitude) < 0x1p-14f  ? subnormal
                         : Vec(magnitude) < 0x1p16f ? normal
                                                    : not_finite;
  const Halves halves = __builtin_convertvector(narrowed | (Words(x) >> 16 & 0x8000), Halves);
  __builtin_memcpy(p, &halves, sizeof halves);
}

KVPASS_INLINE Vec sum_groups(const Vec* v) {
  const auto lane = [&](int i) { return Vec{v[0][i], v[1][i], v[2][i], v[3][i]}; };
  return (lane(0) + lane(2)) + (lane(1) + lane(3));
}

// From sum_groups() of v[0] to v[3], v[4] to v[7] and so on: in lane i, the sum of v[i]'s lanes.
KVPASS_INLINE Vec add_groups(const Vec* groups) { return groups[0]; }

}  // namespace kvpass::KVPASS_VARIANT

#include "vector.h"

namespace kvpass::KVPASS_VARIANT {

using RoundedDot = FloatDot;

struct PlainByteDot : WholeSums {
  static constexpr int kBias = 0;

  // A product of two bytes just fits in 16 bits.
  static KVPASS_INLINE Ints accumulate(Ints levels, Ints inputs, Ints sum) {
    using Shorts = std::int16_t __attribute__((vector_size(16)));
    using Unsigned = std::uint16_t __attribute__((vector_size(16)));
    const Ints even = Ints(Shorts(Unsigned(levels) & 255) * (Shorts(Unsigned(inputs) << 8) >> 8));
    const Ints odd = Ints(Shorts(Unsigned(levels) >> 8) * (Shorts(inputs) >> 8));
    return sum + (even >> 16) + (odd >> 16) + (Ints(Bits(even) << 16) >> 16) + (Ints(Bits(odd) << 16) >> 16);
  }
};

template <int Largest>
using ByteDot = PlainByteDot;

}  // namespace kvpass::KVPASS_VARIANT
