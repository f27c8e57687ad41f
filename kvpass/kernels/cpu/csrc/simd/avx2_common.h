// The vector layer for AVX2 with FMA and F16C: 16 registers of 8 floats.
#pragma once

#include <immintrin.h>

#include "stored.h"

namespace kvpass::KVPASS_VARIANT {

constexpr int kLanes = 8;
constexpr int kAccumulators = 12;
// A linear's register tile: weight rows by tokens.
constexpr int kTileRows = 3, kTileTokens = 4;
// The same for packed weights: vectors of rows by tokens.
constexpr int kPackedVectors = 2, kPackedTokens = 4;
// About so many of their products hide what a loop costs.
constexpr int kUnrolledProducts = 32;
// The most bytes of one token's input in a slab, so that a tile's inputs stay in the L1 cache.
constexpr int kSlabBytes = 4096;

using Vec = float __attribute__((vector_size(32)));
using Ints = std::int32_t __attribute__((vector_size(32)));

KVPASS_INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
KVPASS_INLINE Vec madd(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

// Keeps the compiler from loading a value again for each product that uses it.
template <class Register>
KVPASS_INLINE Register in_register(Register x) {
  asm("" : "+x"(x));
  return x;
}

KVPASS_INLINE __m128i load_halves(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }

KVPASS_INLINE Ints load_bytes(const void* p) {
  return Ints(_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(p))));
}

// The low byte of each lane.
KVPASS_INLINE void store_bytes(void* p, Ints x) {
  const __m256i low = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  const __m128i both = _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
  _mm_storel_epi64(static_cast<__m128i*>(p), both);
}

// Each byte of `codes`, which is below 16, picks a byte of the 16 that `table` repeats.
KVPASS_INLINE Ints look_up(Ints table, Ints codes) {
  return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(codes)));
}

// The broadcast costs only a load, so one shuffle widens all eight. It is in assembly so that its
// pattern stays in memory: a full tile has no register to spare.
KVPASS_INLINE Vec load(const BF16* p) {
  using Pattern = std::int16_t __attribute__((vector_size(32)));
  static constexpr Pattern kSpread = {-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,
                                      -1, 0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e};
  __m256i x = _mm256_broadcastsi128_si256(load_halves(p));
  asm("vpshufb %1, %0, %0" : "+x"(x) : "m"(kSpread));
  return _mm256_castsi256_ps(x);
}

KVPASS_INLINE Vec load(const F16* p) { return _mm256_cvtph_ps(load_halves(p)); }

KVPASS_INLINE void store(F16* p, Vec x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(p), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// Each group of four lanes of the result holds the sums of that group in v[0] to v[3].
KVPASS_INLINE Vec sum_groups(const Vec* v) {
  const auto of_two = [](Vec a, Vec b) -> Vec { return _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b); };
  const Vec a = of_two(v[0], v[1]), b = of_two(v[2], v[3]);
  return _mm256_shuffle_ps(a, b, 0x44) + _mm256_shuffle_ps(a, b, 0xee);
}

// From sum_groups() of v[0] to v[3], v[4] to v[7] and so on: in lane i, the sum of v[i]'s lanes.
KVPASS_INLINE Vec add_groups(const Vec* groups) {
  const Vec a = groups[0], b = groups[1];
  return _mm256_permute2f128_ps(a, b, 0x20) + _mm256_permute2f128_ps(a, b, 0x31);
}

}  // namespace kvpass::KVPASS_VARIANT

#include "vector.h"

namespace kvpass::KVPASS_VARIANT {
using RoundedDot = FloatDot;
}
