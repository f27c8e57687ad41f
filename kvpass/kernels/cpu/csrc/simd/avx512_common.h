// The vector layer for AVX-512 F, BW, DQ and VL: 32 registers of 16 floats.
#pragma once

#include <immintrin.h>

#include "stored.h"

namespace kvpass::KVPASS_VARIANT {

constexpr int kLanes = 16;
constexpr int kAccumulators = 24;
// A linear's register tile: weight rows by tokens.
constexpr int kTileRows = 4, kTileTokens = 6;
// The same for packed weights: vectors of rows by tokens.
constexpr int kPackedVectors = 4, kPackedTokens = 5;
// About so many of their products hide what a loop costs.
constexpr int kUnrolledProducts = 32;
// The most bytes of one token's input in a slab, so that a tile's inputs stay in the L1 cache.
constexpr int kSlabBytes = 2560;

using Vec = float __attribute__((vector_size(64)));
using Ints = std::int32_t __attribute__((vector_size(64)));

KVPASS_INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
KVPASS_INLINE Vec madd(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

// Keeps the compiler from loading a value again for each product that uses it.
template <class Register>
KVPASS_INLINE Register in_register(Register x) {
  asm("" : "+v"(x));
  return x;
}

KVPASS_INLINE __m256i load_halves(const void* p) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(p));
}

KVPASS_INLINE Ints load_bytes(const void* p) {
  return Ints(_mm512_cvtepu8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(p))));
}

// The low byte of each lane.
KVPASS_INLINE void store_bytes(void* p, Ints x) {
  _mm_storeu_si128(static_cast<__m128i*>(p), _mm512_cvtepi32_epi8(__m512i(x)));
}

// Each byte of `codes`, which is below 16, picks a byte of the 16 that `table` repeats.
KVPASS_INLINE Ints look_up(Ints table, Ints codes) {
  return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
}

KVPASS_INLINE Vec load(const BF16* p) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_halves(p)), 16));
}

KVPASS_INLINE Vec load(const F16* p) { return _mm512_cvtph_ps(load_halves(p)); }

KVPASS_INLINE void store(F16* p, Vec x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(p), _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

// Each group of four lanes of the result holds the sums of that group in v[0] to v[3].
KVPASS_INLINE Vec sum_groups(const Vec* v) {
  const auto of_two = [](Vec a, Vec b) -> Vec { return _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b); };
  const Vec a = of_two(v[0], v[1]), b = of_two(v[2], v[3]);
  return _mm512_shuffle_ps(a, b, 0x44) + _mm512_shuffle_ps(a, b, 0xee);
}

// From sum_groups() of v[0] to v[3], v[4] to v[7] and so on: in lane i, the sum of v[i]'s lanes.
KVPASS_INLINE Vec add_groups(const Vec* groups) {
  const auto fold_quarters = [](Vec a, Vec b) -> Vec {
    return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xdd);
  };
  return fold_quarters(fold_quarters(groups[0], groups[1]), fold_quarters(groups[2], groups[3]));
}

}  // namespace kvpass::KVPASS_VARIANT

#include "vector.h"
