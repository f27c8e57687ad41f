// The part of the vector layer that reads the same on every instruction set. Each set's header
// includes it after defining Vec, Ints, splat, madd, in_register, the sums and the narrow types' loads.
#pragma once

#include <type_traits>
#include <utility>

#include "../operand.h"

namespace kvpass::KVPASS_VARIANT {

using Bits = std::uint32_t __attribute__((vector_size(sizeof(Vec))));

template <class T>
KVPASS_INLINE T load_as(const void* p) {
  T x;
  __builtin_memcpy(&x, p, sizeof x);
  return x;
}

KVPASS_INLINE Vec load(const float* p) { return load_as<Vec>(p); }

KVPASS_INLINE void store(float* p, Vec x) { __builtin_memcpy(p, &x, sizeof x); }

// One of the rows that lie at p.
template <class T>
KVPASS_INLINE Vec load_row(const T* p, int) {
  return load(p);
}

KVPASS_INLINE Vec load_row(const Byte* p, int) { return __builtin_convertvector(load_bytes(p), Vec); }

// The first row is the whole byte, so it has 16 times the second in it: a mask would cost a register.
KVPASS_INLINE Vec load_row(const Nibbles* p, int row) {
  return __builtin_convertvector(row ? load_bytes(p) >> 4 : load_bytes(p), Vec);
}

// Rounds to nearest, ties to even.
KVPASS_INLINE void store(BF16* p, Vec x) {
  using Narrow = std::uint16_t __attribute__((vector_size(sizeof(Vec) / 2)));
  const Bits bits = Bits(x);
  const Bits rounded = x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x00400000;
  const Narrow narrow = __builtin_convertvector(rounded >> 16, Narrow);
  __builtin_memcpy(p, &narrow, sizeof narrow);
}

// The nearest whole numbers, ties to even, for magnitudes below 2^22.
KVPASS_INLINE Ints nearest(Vec x) { return Ints(Bits(x + 0x1.8p23f) - Bits(splat(0x1.8p23f))); }

// A row's last few elements are rare, so callers share this code. It is static so that they know which
// registers it leaves alone.
template <class T>
[[gnu::noinline]] static Vec load_some(const T* p, Index count) {
  T padded[kLanes] = {};
  for (Index i = 0; i < count; ++i) padded[i] = p[i];
  return load(padded);
}

template <class T>
[[gnu::noinline]] static void store_some(T* p, Vec x, Index count) {
  T padded[kLanes];
  store(padded, x);
  for (Index i = 0; i < count; ++i) p[i] = padded[i];
}

// With `available` elements left at p: never reads past them, and fills the other lanes with zero.
template <class T>
KVPASS_INLINE Vec load(const T* p, Index available) {
  return __builtin_expect(available >= kLanes, true) ? load(p) : load_some(p, available);
}

template <class T>
KVPASS_INLINE void store(T* p, Vec x, Index available) {
  __builtin_expect(available >= kLanes, true) ? store(p, x) : store_some(p, x, available);
}

// Both return b if either is NaN.
KVPASS_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }
KVPASS_INLINE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }

KVPASS_INLINE Vec lane_numbers() {
  Vec numbers;
  KVPASS_UNROLL for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

template <int Distance, class V, int... Lane>
KVPASS_INLINE V swap_lanes(V x, std::integer_sequence<int, Lane...>) {
  return V{x[Lane ^ Distance]...};
}

template <int Distance, class V>
KVPASS_INLINE V swap_lanes(V x) {
  return swap_lanes<Distance>(x, std::make_integer_sequence<int, kLanes>{});
}

// Combines all the lanes, into every lane.
template <int Distance = kLanes / 2, class V, class Combine>
KVPASS_INLINE V across_lanes(V x, Combine combine) {
  if constexpr (Distance > 0) return across_lanes<Distance / 2>(combine(x, swap_lanes<Distance>(x)), combine);
  return x;
}

KVPASS_INLINE float sum_lanes(Vec x) {
  return across_lanes(x, [](Vec a, Vec b) { return a + b; })[0];
}

using Quad = float __attribute__((vector_size(16)));

// What sum_groups() and add_groups() give for four vectors, to the bit.
KVPASS_INLINE Quad sum_four(const Vec* v) {
  const Vec groups = sum_groups(v);
  const auto group = [&](int i) {
    return Quad{groups[4 * i], groups[4 * i + 1], groups[4 * i + 2], groups[4 * i + 3]};
  };
  if constexpr (kLanes == 16) return (group(0) + group(1)) + (group(2) + group(3));
  return kLanes == 8 ? group(0) + group(1) : group(0);
}

KVPASS_INLINE float largest_lane(Vec x) {
  return across_lanes(x, [](Vec a, Vec b) { return larger(a, b); })[0];
}

// How a linear multiplies: read() turns kStep stored elements into a register, and accumulate()
// adds two registers' products to a sum. Each instruction set also names a RoundedDot, for bf16
// weights whose inputs may be rounded.
struct FloatDot {
  using Element = float;
  using Register = Vec;
  static constexpr int kStep = kLanes;

  template <class T>
  static KVPASS_INLINE Register read(const T* p) {
    return load(p);
  }
  static KVPASS_INLINE Vec accumulate(Register a, Register b, Vec sum) { return madd(a, b, sum); }
};

// Whether it also has what a PairProduct needs.
template <class Dot>
constexpr bool kMultipliesPairs = false;

// Each instruction set also names a ByteDot<Largest>. Its accumulate() adds to each lane the products of
// four unsigned levels, less kBias, with four signed inputs. Most keep their sums as they are:
struct WholeSums {
  static KVPASS_INLINE Ints start(std::int32_t first) { return Ints{} + first; }
  static KVPASS_INLINE Ints total(Ints sum, std::int32_t) { return sum; }
};

}  // namespace kvpass::KVPASS_VARIANT
