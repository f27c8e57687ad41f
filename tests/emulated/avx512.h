// The AVX-512 intrinsics that the kernels use, lane by lane, after Intel's description of each.
// With these the AVX-512 variants' tile shapes, sums and bf16 path can be tested on any AVX2 CPU.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace emulated {

using Floats = float __attribute__((vector_size(64)));
using Words = std::uint32_t __attribute__((vector_size(64)));
using Pairs = std::uint16_t __attribute__((vector_size(64)));
using Halves = std::uint16_t __attribute__((vector_size(32)));
using Bytes = std::uint8_t __attribute__((vector_size(16)));

template <class Vector, class Lane>
static Vector lanes(Lane lane) {
  Vector result{};
  for (unsigned i = 0; i < sizeof result / sizeof result[0]; ++i) result[i] = lane(i);
  return result;
}

static inline Floats set1(float x) {
  return lanes<Floats>([&](int) { return x; });
}

[[gnu::noinline]] static Floats fmadd(Floats a, Floats b, Floats c) {
  return lanes<Floats>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}

static inline Floats unpack(Floats a, Floats b, int half) {
  return lanes<Floats>([&](int i) { return (i % 2 ? b : a)[i / 4 * 4 + half + i % 4 / 2]; });
}

static inline Floats shuffle(Floats a, Floats b, int picks) {
  return lanes<Floats>([&](int i) { return (i % 4 < 2 ? a : b)[i / 4 * 4 + (picks >> i % 4 * 2 & 3)]; });
}

static inline Floats shuffle_quarters(Floats a, Floats b, int picks) {
  return lanes<Floats>([&](int i) { return (i < 8 ? a : b)[(picks >> i / 4 * 2 & 3) * 4 + i % 4]; });
}

[[gnu::noinline]] static Floats from_f16(__m256i x) {
  return lanes<Floats>([&](int i) { return _cvtsh_ss(Halves(x)[i]); });
}

[[gnu::noinline]] static __m256i to_f16(Floats x) {
  return __m256i(lanes<Halves>([&](int i) { return _cvtss_sh(x[i], _MM_FROUND_TO_NEAREST_INT); }));
}

// The second argument fills the low half.
[[gnu::noinline, maybe_unused]] static Pairs to_bf16(Floats high, Floats low) {
  return lanes<Pairs>([&](int i) {
    const std::uint32_t bits = Words(i < 16 ? low : high)[i % 16];
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  });
}

// The odd product is added first.
[[gnu::noinline, maybe_unused]] static Floats dot_pairs(Floats sum, Pairs a, Pairs b) {
  sum = fmadd(Floats(Words(a) & 0xffff0000), Floats(Words(b) & 0xffff0000), sum);
  return fmadd(Floats(Words(a) << 16), Floats(Words(b) << 16), sum);
}

using AllBytes = std::uint8_t __attribute__((vector_size(64)));
using SignedBytes = std::int8_t __attribute__((vector_size(64)));
using Shorts = std::int16_t __attribute__((vector_size(64)));

[[gnu::noinline]] static __m128i low_bytes(__m512i x) {
  return __m128i(lanes<Bytes>([&](int i) { return Words(x)[i]; }));
}

[[gnu::noinline, maybe_unused]] static __m512i unpack_shorts(__m512i a, __m512i b, int from) {
  return __m512i(lanes<Pairs>([&](int i) { return Pairs(i % 2 ? b : a)[i / 8 * 8 + from + i % 8 / 2]; }));
}

[[gnu::noinline, maybe_unused]] static Floats pick_of_two(Floats a, __m512i picks, Floats b) {
  return lanes<Floats>([&](int i) { return (Words(picks)[i] & 16 ? b : a)[Words(picks)[i] & 15]; });
}

// Each quarter has its own table.
[[gnu::noinline]] static __m512i shuffle_bytes(__m512i table, __m512i picks) {
  return __m512i(lanes<AllBytes>([&](int i) {
    return AllBytes(picks)[i] & 128 ? 0 : AllBytes(table)[i / 16 * 16 + (AllBytes(picks)[i] & 15)];
  }));
}

[[gnu::noinline, maybe_unused]] static std::uint64_t sign_bits(__m512i x) {
  std::uint64_t mask = 0;
  for (int i = 0; i < 64; ++i) mask |= std::uint64_t(AllBytes(x)[i] >> 7) << i;
  return mask;
}

[[gnu::noinline, maybe_unused]] static __m512i subtract_where(__m512i rest, std::uint64_t mask, __m512i a,
                                                              __m512i b) {
  return __m512i(lanes<AllBytes>(
      [&](int i) { return mask >> i & 1 ? AllBytes(a)[i] - AllBytes(b)[i] : AllBytes(rest)[i]; }));
}

static inline int product(__m512i a, __m512i b, int i) { return AllBytes(a)[i] * SignedBytes(b)[i]; }

[[gnu::noinline, maybe_unused]] static __m512i dot_bytes(__m512i sum, __m512i a, __m512i b) {
  Words result = Words(sum);
  for (int i = 0; i < 64; ++i) result[i / 4] += product(a, b, i);
  return __m512i(result);
}

[[gnu::noinline, maybe_unused]] static __m512i add_byte_pairs(__m512i a, __m512i b) {
  return __m512i(lanes<Shorts>([&](int i) {
    const int sum = product(a, b, 2 * i) + product(a, b, 2 * i + 1);
    return sum < -32768 ? -32768 : sum > 32767 ? 32767 : sum;
  }));
}

[[gnu::noinline, maybe_unused]] static __m512i add_short_pairs(__m512i a, __m512i b) {
  return __m512i(lanes<Words>([&](int i) {
    return Shorts(a)[2 * i] * Shorts(b)[2 * i] + Shorts(a)[2 * i + 1] * Shorts(b)[2 * i + 1];
  }));
}

}  // namespace emulated

// No register is this wide, so the kernels' hints to the register allocator must go.
#define asm(...) void()
#define __m512bh emulated::Pairs
#define _mm512_set1_ps emulated::set1
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_unpacklo_ps(a, b) emulated::unpack(a, b, 0)
#define _mm512_unpackhi_ps(a, b) emulated::unpack(a, b, 2)
#undef _mm512_shuffle_ps
#define _mm512_shuffle_ps emulated::shuffle
#undef _mm512_shuffle_f32x4
#define _mm512_shuffle_f32x4 emulated::shuffle_quarters
#define _mm512_cvtepu16_epi32(x) __builtin_convertvector(emulated::Halves(x), emulated::Words)
#define _mm512_cvtepu8_epi32(x) __builtin_convertvector(emulated::Bytes(x), emulated::Words)
#undef _mm512_slli_epi32
#define _mm512_slli_epi32(x, bits) ((x) << (bits))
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
#define _mm512_maddubs_epi16 emulated::add_byte_pairs
#define _mm512_madd_epi16 emulated::add_short_pairs
#define _mm512_movepi8_mask emulated::sign_bits
#define _mm512_mask_sub_epi8 emulated::subtract_where
