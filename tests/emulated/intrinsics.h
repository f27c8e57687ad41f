// The AVX-512 and AVX-VNNI intrinsics that the kernels use, so that their variants run on any CPU with AVX2.
// The kernels are then compiled without optimising, and intrinsics.cpp with it.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace emulated {

using Floats = float __attribute__((vector_size(64)));
using Words = std::uint32_t __attribute__((vector_size(64)));
using Pairs = std::uint16_t __attribute__((vector_size(64)));

// By reference, as compilers pass vectors that fit no register in ways of their own.
Floats set1(float x);
Floats fmadd(const Floats& a, const Floats& b, const Floats& c);
Floats unpack(const Floats& a, const Floats& b, int from);
Floats shuffle(const Floats& a, const Floats& b, int picks);
Floats shuffle_quarters(const Floats& a, const Floats& b, int picks);
Floats pick_of_two(const Floats& a, const __m512i& picks, const Floats& b);
Floats from_f16(const __m256i& x);
__m256i to_f16(const Floats& x);
Pairs to_bf16(const Floats& high, const Floats& low);
Floats dot_pairs(const Floats& sum, const Pairs& a, const Pairs& b);
Words widen_shorts(const __m256i& x);
Words widen_bytes(const __m128i& x);
Words shift_left(const Words& x, int bits);
__m128i low_bytes(const __m512i& x);
__m512i unpack_shorts(const __m512i& a, const __m512i& b, int from);
__m512i shuffle_bytes(const __m512i& table, const __m512i& picks);
std::uint64_t sign_bits(const __m512i& x);
__m512i subtract_where(const __m512i& rest, std::uint64_t mask, const __m512i& a, const __m512i& b);
__m256i dot_bytes(const __m256i& sum, const __m256i& a, const __m256i& b);
__m512i dot_bytes(const __m512i& sum, const __m512i& a, const __m512i& b);
__m512i add_byte_pairs(const __m512i& a, const __m512i& b);
__m512i add_short_pairs(const __m512i& a, const __m512i& b);

}  // namespace emulated

// No register is this wide, so the kernels' hints to the register allocator must go.
#ifndef KVPASS_KEEPS_ASSEMBLY
#define asm(...) void()
#endif
#define __m512bh emulated::Pairs
#define _mm512_set1_ps emulated::set1
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_unpacklo_ps(a, b) emulated::unpack(a, b, 0)
#define _mm512_unpackhi_ps(a, b) emulated::unpack(a, b, 2)
#undef _mm512_shuffle_ps
#define _mm512_shuffle_ps emulated::shuffle
#undef _mm512_shuffle_f32x4
#define _mm512_shuffle_f32x4 emulated::shuffle_quarters
#define _mm512_cvtepu16_epi32 emulated::widen_shorts
#define _mm512_cvtepu8_epi32 emulated::widen_bytes
#undef _mm512_slli_epi32
#define _mm512_slli_epi32 emulated::shift_left
#define _mm512_castsi512_ps(x) emulated::Floats(x)
#define _mm512_cvtph_ps emulated::from_f16
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, rounding) emulated::to_f16(x)
#define _mm512_cvtne2ps_pbh emulated::to_bf16
#define _mm512_dpbf16_ps emulated::dot_pairs
#define _mm512_cvtepi32_epi8 emulated::low_bytes
#define _mm512_shuffle_epi8 emulated::shuffle_bytes
#define _mm512_unpacklo_epi16(a, b) emulated::unpack_shorts(a, b, 0)
#define _mm512_unpackhi_epi16(a, b) emulated::unpack_shorts(a, b, 4)
#define _mm512_permutex2var_ps emulated::pick_of_two
#define _mm512_dpbusd_epi32 emulated::dot_bytes
#define _mm256_dpbusd_avx_epi32 emulated::dot_bytes
#define _mm512_maddubs_epi16 emulated::add_byte_pairs
#define _mm512_madd_epi16 emulated::add_short_pairs
#define _mm512_movepi8_mask emulated::sign_bits
#define _mm512_mask_sub_epi8 emulated::subtract_where
