// Functions of one value, to a few units in the last place. No lane depends on another, so a
// result does not depend on where in a vector its value falls.
#pragma once

#include "tasks.h"

namespace kvpass::KVPASS_VARIANT {

// e^x = power * (1 + rest), where power is a power of two.
struct SplitExp {
  Vec power, rest;
};

// For x between -87 and 88.
KVPASS_INLINE SplitExp split_exp(Vec x) {
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves that number in the low bits.
  const Vec shifter = splat(0x1.8p23f + 127);
  const Vec shifted = madd(x, splat(1.44269504f), shifter);
  const Vec n = shifted - shifter;
  // ln 2 in two parts, the first so short that its product with n is exact.
  const Vec r = madd(n, splat(2.12194440e-4f), madd(n, splat(-0.693359375f), x));
  Vec series = splat(1.0f / 5040);
  series = madd(series, r, splat(1.0f / 720));
  series = madd(series, r, splat(1.0f / 120));
  series = madd(series, r, splat(1.0f / 24));
  series = madd(series, r, splat(1.0f / 6));
  series = madd(series, r, splat(0.5f));
  return {Vec(Bits(shifted) << 23), madd(series, r * r, r)};
}

// Exactly 0 below -87, which is how a masked score drops out of a sum.
KVPASS_INLINE Vec exp(Vec x) {
  const auto [power, rest] = split_exp(smaller(splat(88), x));
  return x < -87 ? Vec{} : madd(power, rest, power);
}

// For x up to 0, to 4 parts in a million: a thousandth of what rounding to bf16 loses. 0 below -88.
KVPASS_INLINE Vec rough_exp(Vec x) {
  const Vec y = larger(splat(-127), x * 1.44269504f), shifter = splat(0x1.8p23f + 127), shifted = y + shifter;
  const Vec r = y - (shifted - shifter);
  Vec series = madd(splat(0.0096004092f), r, splat(0.055916977f));
  series = madd(madd(madd(series, r, splat(0.24023719f)), r, splat(0.69312198f)), r, splat(1));
  return series * Vec(Bits(shifted) << 23);
}

KVPASS_INLINE Vec tanh(Vec x) {
  const auto [power, rest] = split_exp(2 * larger(splat(-10), smaller(splat(10), x)));
  const Vec exp_minus_one = madd(power, rest, power - 1);
  return exp_minus_one / (exp_minus_one + 2);
}

KVPASS_INLINE Vec times_sigmoid(Vec x, Vec z) { return x / (1 + exp(-z)); }

// Abramowitz and Stegun's formula 7.1.26 for erfc, good to 1.5e-7.
KVPASS_INLINE Vec normal_cdf(Vec x) {
  const Vec z = larger(-x, x) * 0.707106781f;
  const Vec t = 1 / madd(z, splat(0.3275911f), splat(1));
  Vec series = madd(t, splat(1.061405429f), splat(-1.453152027f));
  series = madd(series, t, splat(1.421413741f));
  series = madd(series, t, splat(-0.284496736f));
  series = madd(series, t, splat(0.254829592f));
  const Vec tail = 0.5f * series * t * exp(-z * z);
  return x < 0 ? tail : 1 - tail;
}

KVPASS_INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::identity: return x;
    case Activation::relu: return larger(Vec{}, x);
    case Activation::relu_squared: return larger(Vec{}, x) * larger(Vec{}, x);
    case Activation::silu: return times_sigmoid(x, x);
    case Activation::gelu: return x * normal_cdf(x);
    case Activation::gelu_tanh: return times_sigmoid(x, 1.59576912f * x * madd(0.044715f * x, x, splat(1)));
    case Activation::quick_gelu: return times_sigmoid(x, 1.702f * x);
    case Activation::sigmoid: return times_sigmoid(splat(1), x);
    case Activation::tanh: return tanh(x);
  }
  return x;
}

}  // namespace kvpass::KVPASS_VARIANT
