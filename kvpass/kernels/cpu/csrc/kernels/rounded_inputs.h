// A token's inputs as a packed matrix takes them: bytes, with a scale for each span.
#pragma once

#include "packed_weights.h"

namespace kvpass::KVPASS_VARIANT {

constexpr int kRotationVectors = kRotation / kLanes;

// The Hadamard transform of `Count` vectors, lane by lane.
template <int Count>
KVPASS_INLINE void mix_vectors(Vec* v) {
  KVPASS_UNROLL for (int distance = 1; distance < Count; distance *= 2) {
    KVPASS_UNROLL for (int pair = 0; pair < Count / 2; ++pair) {
      const int i = pair / distance * 2 * distance + pair % distance;
      const Vec a = v[i], b = v[i + distance];
      v[i] = a + b, v[i + distance] = a - b;
    }
  }
}

template <int Distance = 1>
KVPASS_INLINE Vec mix_lanes(Vec x) {
  if constexpr (Distance < kLanes) {
    const Vec signs = (__builtin_convertvector(lane_numbers(), Ints) & Distance) ? splat(-1) : splat(1);
    return mix_lanes<2 * Distance>(madd(x, signs, swap_lanes<Distance>(x)));
  }
  return x;
}

// The Hadamard transform of kRotation values. It spreads an outlier evenly over all of them.
KVPASS_INLINE void rotate(Vec* v) {
  KVPASS_UNROLL for (int i = 0; i < kRotationVectors; ++i) v[i] = mix_lanes(v[i]);
  mix_vectors<kRotationVectors>(v);
}

// NaN if any is, as the bits are compared.
KVPASS_INLINE float largest_magnitude(const Vec* v, Index count) {
  const auto larger_bits = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints most{};
  for (Index i = 0; i < count; ++i) most = larger_bits(most, Ints(v[i]) & 0x7fffffff);
  return Vec(across_lanes(most, larger_bits))[0];
}

struct RoundedSlab {
  struct Span {
    float scale;
    std::int32_t first;  // what its integer sums start from, which takes the zero level out of them
    float sum;           // of its inputs as rounded
  };

  alignas(kCacheLine) std::int8_t codes[kSlab];
  Span spans[kMostSpans];

  // `zero` is the part of the zero level that the products leave in.
  void round(const float* x, const Operand& matrix, Index slab, std::int32_t zero) {
    const Packing& packing = *matrix.packing;
    const Index count = inputs_in(packing, slab), start = slab * kSlab;
    Vec values[kSlab / kLanes];
    for (Index k = 0; k < count; k += kLanes) {
      const Index left = packing.columns - start - k;
      Vec& v = values[k / kLanes] = left > 0 ? load(x + start + k, left) : Vec{};
      if (packing.rotated) v *= input_factors(matrix, start + k);
      for (Index lane = 0; packing.reordered && lane < lesser(kLanes, left); ++lane) {
        v[lane] = x[lesser(input_of(matrix, start + k + lane), packing.columns - 1)];
      }
    }
    for (Index k = 0; packing.rotated && k < count; k += kRotation) rotate(values + k / kLanes);

    Span* span = spans;
    for (Index k = 0; k < count; k += packing.span, ++span) {
      const float most = largest_magnitude(values + k / kLanes, packing.span / kLanes);
      const float inverse = most > 0x1p-120f ? 127 / most : 0;
      Ints sums{};
      for (Index i = k; i < k + packing.span; i += kLanes) {
        const Ints rounded = nearest(values[i / kLanes] * inverse);
        store_bytes(codes + i, rounded);
        sums += rounded;
      }
      const std::int32_t sum = across_lanes(sums, [](Ints a, Ints b) { return a + b; })[0];
      *span = {most / 127, -zero * sum, most / 127 * sum};
    }
  }
};

}  // namespace kvpass::KVPASS_VARIANT
