// Lane by lane, after Intel's description of each.
#include "intrinsics.h"

#include <type_traits>

namespace emulated {
namespace {

using Halves = std::uint16_t __attribute__((vector_size(32)));
using Bytes = std::uint8_t __attribute__((vector_size(16)));
using AllBytes = std::uint8_t __attribute__((vector_size(64)));
using Shorts = std::int16_t __attribute__((vector_size(64)));

template <class Lane, class Vector>
Lane at(const Vector& vector, int i) {
  Lane lane;
  __builtin_memcpy(&lane, reinterpret_cast<const char*>(&vector) + i * sizeof lane, sizeof lane);
  return lane;
}

template <class Vector, class Lane>
Vector lanes(Lane lane) {
  constexpr int kCount = sizeof(Vector) / sizeof(Vector{}[0]);
  std::decay_t<decltype(Vector{}[0])> values[kCount];
  for (int i = 0; i < kCount; ++i) values[i] = lane(i);
  return at<Vector>(values, 0);
}

template <class Vector>
int product(const Vector& a, const Vector& b, int i) {
  return at<std::uint8_t>(a, i) * at<std::int8_t>(b, i);
}

template <class Sums, class Vector>
Vector dot_of_bytes(const Vector& sum, const Vector& a, const Vector& b) {
  return Vector(lanes<Sums>([&](int i) {
    return at<std::uint32_t>(sum, i) + product(a, b, 4 * i) + product(a, b, 4 * i + 1) +
           product(a, b, 4 * i + 2) + product(a, b, 4 * i + 3);
  }));
}

}  // namespace

Floats set1(float x) {
  return lanes<Floats>([&](int) { return x; });
}

Floats fmadd(const Floats& a, const Floats& b, const Floats& c) {
  return lanes<Floats>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}

Floats unpack(const Floats& a, const Floats& b, int from) {
  return lanes<Floats>([&](int i) { return (i % 2 ? b : a)[i / 4 * 4 + from + i % 4 / 2]; });
}

Floats shuffle(const Floats& a, const Floats& b, int picks) {
  return lanes<Floats>([&](int i) { return (i % 4 < 2 ? a : b)[i / 4 * 4 + (picks >> i % 4 * 2 & 3)]; });
}

Floats shuffle_quarters(const Floats& a, const Floats& b, int picks) {
  return lanes<Floats>([&](int i) { return (i < 8 ? a : b)[(picks >> i / 4 * 2 & 3) * 4 + i % 4]; });
}

Floats pick_of_two(const Floats& a, const __m512i& picks, const Floats& b) {
  return lanes<Floats>([&](int i) { return (at<int>(picks, i) & 16 ? b : a)[at<int>(picks, i) & 15]; });
}

Floats from_f16(const __m256i& x) {
  return lanes<Floats>([&](int i) { return _cvtsh_ss(at<std::uint16_t>(x, i)); });
}

__m256i to_f16(const Floats& x) {
  return __m256i(lanes<Halves>([&](int i) { return _cvtss_sh(x[i], _MM_FROUND_TO_NEAREST_INT); }));
}

// To nearest, ties to even. A denormal becomes zero, and a NaN a quiet one.
Pairs to_bf16(const Floats& high, const Floats& low) {
  return lanes<Pairs>([&](int i) {
    const auto bits = at<std::uint32_t>(i < 16 ? low : high, i % 16), size = bits & 0x7fffffff;
    if (size < 0x00800000) return bits >> 16 & 0x8000;
    return size > 0x7f800000 ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  });
}

// The odd product is added first. It flushes denormals, as every thread does while it runs kernels.
Floats dot_pairs(const Floats& sum, const Pairs& a, const Pairs& b) {
  const Floats odd = fmadd(Floats(Words(a) & 0xffff0000), Floats(Words(b) & 0xffff0000), sum);
  return fmadd(Floats(Words(a) << 16), Floats(Words(b) << 16), odd);
}

Words widen_shorts(const __m256i& x) {
  return lanes<Words>([&](int i) { return at<std::uint16_t>(x, i); });
}

Words widen_bytes(const __m128i& x) {
  return lanes<Words>([&](int i) { return at<std::uint8_t>(x, i); });
}

Words shift_left(const Words& x, int bits) { return x << bits; }

__m128i low_bytes(const __m512i& x) {
  return __m128i(lanes<Bytes>([&](int i) { return at<std::uint8_t>(x, 4 * i); }));
}

__m512i unpack_shorts(const __m512i& a, const __m512i& b, int from) {
  return __m512i(
      lanes<Pairs>([&](int i) { return at<std::uint16_t>(i % 2 ? b : a, i / 8 * 8 + from + i % 8 / 2); }));
}

// Each quarter has its own table.
__m512i shuffle_bytes(const __m512i& table, const __m512i& picks) {
  return __m512i(lanes<AllBytes>([&](int i) {
    const int pick = at<std::uint8_t>(picks, i);
    return pick & 128 ? 0 : at<std::uint8_t>(table, i / 16 * 16 + (pick & 15));
  }));
}

std::uint64_t sign_bits(const __m512i& x) {
  std::uint64_t mask = 0;
  for (int i = 0; i < 64; ++i) mask |= std::uint64_t(at<std::uint8_t>(x, i) >> 7) << i;
  return mask;
}

__m512i subtract_where(const __m512i& rest, std::uint64_t mask, const __m512i& a, const __m512i& b) {
  return __m512i(lanes<AllBytes>([&](int i) {
    return mask >> i & 1 ? at<std::uint8_t>(a, i) - at<std::uint8_t>(b, i) : at<std::uint8_t>(rest, i);
  }));
}

__m256i dot_bytes(const __m256i& sum, const __m256i& a, const __m256i& b) {
  using Sums = std::uint32_t __attribute__((vector_size(32)));
  return dot_of_bytes<Sums>(sum, a, b);
}

__m512i dot_bytes(const __m512i& sum, const __m512i& a, const __m512i& b) {
  return dot_of_bytes<Words>(sum, a, b);
}

__m512i add_byte_pairs(const __m512i& a, const __m512i& b) {
  return __m512i(lanes<Shorts>([&](int i) {
    const int sum = product(a, b, 2 * i) + product(a, b, 2 * i + 1);
    return sum < -32768 ? -32768 : sum > 32767 ? 32767 : sum;
  }));
}

__m512i add_short_pairs(const __m512i& a, const __m512i& b) {
  const auto of = [&](int i) { return std::uint32_t(at<std::int16_t>(a, i) * at<std::int16_t>(b, i)); };
  return __m512i(lanes<Words>([&](int i) { return of(2 * i) + of(2 * i + 1); }));
}

}  // namespace emulated
