// Elementary functions to two units in the last place. Infinities and NaN fare as in torch. As in all the
// kernels, a denormal counts as zero.
#pragma once

#include "activations.h"

namespace kvpass::KVPASS_VARIANT {

constexpr float kInfinity = __builtin_inff(), kNaN = __builtin_nanf("");

KVPASS_INLINE Vec magnitude(Vec x) { return Vec(Bits(x) & 0x7fffffff); }

KVPASS_INLINE Vec round_down(Vec x) {
  // From 2^23 on, every float is a whole number.
  const Vec whole = Vec(Bits((magnitude(x) + 0x1p23f) - 0x1p23f) | (Bits(x) & 0x80000000));
  return magnitude(x) < 0x1p23f ? (whole > x ? whole - 1 : whole) : x;
}

KVPASS_INLINE Vec square_root(Vec x) {
  KVPASS_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

KVPASS_INLINE Vec power_of(Vec x, Vec y) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_powf(x[i], y[i]);
  return x;
}

KVPASS_INLINE Vec unbounded_exp(Vec x) {
  const auto [power, rest] = split_exp(larger(splat(-105), smaller(splat(89), x)));
  // The power's exponent may have wrapped around. Moving it by 64 towards zero brings it back.
  const Vec moved = Vec(x < 0 ? Bits(power) + (64u << 23) : Bits(power) - (64u << 23));
  return madd(moved, rest, moved) * (x < 0 ? splat(0x1p-64f) : splat(0x1p64f));
}

KVPASS_INLINE Vec exp_minus_one(Vec x) {
  const auto [power, rest] = split_exp(larger(splat(-20), smaller(splat(20), x)));
  return x > 20 ? unbounded_exp(x) : madd(power, rest, power - 1);
}

KVPASS_INLINE Vec logarithm(Vec x) {
  // x = m * 2^n, with m between the roots of 1/2 and 2.
  const Ints exponent = Ints(Bits(x) - 0x3f3504f3) >> 23;
  const Vec n = __builtin_convertvector(exponent, Vec), f = Vec(Bits(x) - (Bits(exponent) << 23)) - 1;
  // ln m = 2 atanh(s), and 2 s = f - s f.
  const Vec s = f / (f + 2), square = s * s;
  Vec series = madd(square, splat(2.0f / 9), splat(2.0f / 7));
  series = madd(madd(series, square, splat(2.0f / 5)), square, splat(2.0f / 3));
  const Vec of_m = madd(s, madd(series, square, -f), f);
  const Vec result = madd(n, splat(0.693359375f), madd(n, splat(-2.12194440e-4f), of_m));
  return x > 0 ? (x < kInfinity ? result : x) : (x == 0 ? splat(-kInfinity) : splat(kNaN));
}

KVPASS_INLINE Vec log_one_plus(Vec x) {
  // The second part makes up for what the sum has rounded away.
  const Vec sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return logarithm(sum) + (lost == lost ? lost : Vec{});
}

}  // namespace kvpass::KVPASS_VARIANT
