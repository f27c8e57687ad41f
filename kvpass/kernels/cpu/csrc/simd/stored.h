// The storage types that are narrower than a float. Arithmetic never happens in them.
#pragma once

#include <cstdint>

#define KVPASS_INLINE inline __attribute__((always_inline))
// Full unrolling keeps a tile's accumulators in registers.
#define KVPASS_UNROLL _Pragma("GCC unroll 32")

namespace kvpass::KVPASS_VARIANT {

enum class BF16 : std::uint16_t {};
enum class F16 : std::uint16_t {};
// Codes of sealed KV: one whole number, or one column of two rows, the first in the low half.
enum class Byte : std::uint8_t {};
enum class Nibbles : std::uint8_t {};

template <class T>
constexpr int kRowsIn = 1;
template <>
inline constexpr int kRowsIn<Nibbles> = 2;

}  // namespace kvpass::KVPASS_VARIANT
