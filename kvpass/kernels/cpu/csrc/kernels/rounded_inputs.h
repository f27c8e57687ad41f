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

// In every lane. NaN if any is, as the bits are compared.
KVPASS_INLINE Vec largest_magnitude(const Vec* v, Index count) {
  const auto larger_bits = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints most{};
  for (Index i = 0; i < count; ++i) most = larger_bits(most, Ints(v[i]) & 0x7fffffff);
  return Vec(across_lanes(most, larger_bits));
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
  void round(const float* x, const Operand& matrix, Index order, Index slab, std::int32_t zero) {
    const Packing& packing = *matrix.packing;
    const Index count = inputs_in(packing, slab), start = slab * kSlab;
    const Index available = lesser(kSlab, packing.columns - start);
    Vec values[kSlab / kLanes];
    const float* inputs = x + start;
    if (packing.reordered || available < count) {
      float* gathered = reinterpret_cast<float*>(values);
      const Index filled = lesser(available, count), last = packing.columns - 1;
      if (packing.reordered) {
        const char* columns = inputs_of(matrix, order) + 4 * start;
        for (Index k = 0; k < filled; ++k)
          gathered[k] = x[lesser(load_as<std::uint32_t>(columns + 4 * k), last)];
      } else {
        for (Index k = 0; k < filled; ++k) gathered[k] = inputs[k];
      }
      for (Index k = filled; k < count; ++k) gathered[k] = 0;
      inputs = gathered;
    }
    for (Index k = 0; packing.rotated && k < count; k += kRotation) {
      Vec v[kRotationVectors];
      KVPASS_UNROLL for (int i = 0; i < kRotationVectors; ++i) {
        v[i] = load(inputs + k + i * kLanes) * input_factors(matrix, start + k + i * kLanes);
      }
      rotate(v);
      KVPASS_UNROLL for (int i = 0; i < kRotationVectors; ++i) values[k / kLanes + i] = v[i];
    }
    if (packing.rotated) inputs = reinterpret_cast<const float*>(values);
    if (packing.span == kRotation) return round_spans<kRotation>(inputs, count, zero);
    if (packing.span == kChunk) return round_spans<kChunk>(inputs, count, zero);
    round_spans<kChunk / 2>(inputs, count, zero);
  }

  template <int Size>
  KVPASS_INLINE void round_spans(const float* inputs, Index count, std::int32_t zero) {
    constexpr int kVectors = Size / kLanes;
    // In a loop of their own, so that the spans' divisions overlap.
    for (Index k = 0; k < count; k += Size) {
      Vec v[kVectors];
      KVPASS_UNROLL for (int i = 0; i < kVectors; ++i) v[i] = load(inputs + k + i * kLanes);
      spans[k / Size].scale = largest_magnitude(v, kVectors)[0] * (1.0f / 127);
    }
    for (Index k = 0; k < count; k += Size) {
      Span& span = spans[k / Size];
      const float inverse = span.scale > 0x1p-120f ? 1 / span.scale : 0;
      Bits sums{};  // unsigned, as a NaN leaves any bits
      KVPASS_UNROLL for (int i = 0; i < Size; i += kLanes) {
        const Ints rounded = nearest(load(inputs + k + i) * inverse);
        store_bytes(codes + k + i, rounded);
        sums += Bits(rounded);
      }
      const std::int16_t sum = across_lanes(sums, [](Bits a, Bits b) { return a + b; })[0];
      span.first = -zero * sum;
      span.sum = span.scale * sum;
    }
  }
};

}  // namespace kvpass::KVPASS_VARIANT
