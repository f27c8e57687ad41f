// The vector layer for NEON on 64-bit Arm: 32 registers of 4 floats.
#pragma once

#include <arm_neon.h>

#include "stored.h"

namespace kvpass::KVPASS_VARIANT {

constexpr int kLanes = 4;
constexpr int kAccumulators = 24;
// A linear's register tile: weight rows by tokens.
constexpr int kTileRows = 4, kTileTokens = 6;
// The same for packed weights: vectors of rows by tokens. A fifth token leaves no room to decode them.
constexpr int kPackedVectors = 4, kPackedTokens = 4;
// About so many of their products hide what a loop costs.
constexpr int kUnrolledProducts = 32;
// The most bytes of one token's input in a slab, so that a tile's inputs stay in the L1 cache.
constexpr int kSlabBytes = 4096;

using Vec = float __attribute__((vector_size(16)));
using Ints = std::int32_t __attribute__((vector_size(16)));

KVPASS_INLINE Vec splat(float x) { return vdupq_n_f32(x); }
KVPASS_INLINE Vec madd(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

// Keeps the compiler from loading a value again for each product that uses it.
template <class Register>
KVPASS_INLINE Register in_register(Register x) {
  asm("" : "+w"(x));
  return x;
}

KVPASS_INLINE uint16x4_t load_halves(const void* p) {
  uint16x4_t halves;
  __builtin_memcpy(&halves, p, sizeof halves);
  return halves;
}

KVPASS_INLINE Ints load_bytes(const void* p) {
  std::uint32_t word;
  __builtin_memcpy(&word, p, sizeof word);
  // An index beyond the table yields zero, so one look-up widens all four.
  constexpr Ints kSpread = {0x10101000, 0x10101001, 0x10101002, 0x10101003};
  return Ints(vqtbl1q_u8(uint8x16_t(vdupq_n_u32(word)), uint8x16_t(kSpread)));
}

// The low byte of each lane.
KVPASS_INLINE void store_bytes(void* p, Ints x) {
  const std::int32_t word = Ints(vqtbl1q_u8(uint8x16_t(x), uint8x16_t(vdupq_n_u32(0x0c080400))))[0];
  __builtin_memcpy(p, &word, sizeof word);
}

// Each byte of `codes`, which is below 16, picks a byte of `table`.
KVPASS_INLINE Ints look_up(Ints table, Ints codes) {
  return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(codes)));
}

KVPASS_INLINE Vec load(const BF16* p) { return Vec(vshll_n_u16(load_halves(p), 16)); }

KVPASS_INLINE Vec load(const F16* p) { return vcvt_f32_f16(float16x4_t(load_halves(p))); }

KVPASS_INLINE void store(F16* p, Vec x) {
  const float16x4_t halves = vcvt_f16_f32(x);
  __builtin_memcpy(p, &halves, sizeof halves);
}

KVPASS_INLINE Vec sum_groups(const Vec* v) {
  return vpaddq_f32(vpaddq_f32(v[0], v[1]), vpaddq_f32(v[2], v[3]));
}

// From sum_groups() of v[0] to v[3], v[4] to v[7] and so on: in lane i, the sum of v[i]'s lanes.
KVPASS_INLINE Vec add_groups(const Vec* groups) { return groups[0]; }

}  // namespace kvpass::KVPASS_VARIANT

#include "vector.h"
