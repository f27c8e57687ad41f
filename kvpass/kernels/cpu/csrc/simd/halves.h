// The 16-bit storage types. Arithmetic never happens in them.
#pragma once

#include <cstdint>

#define KVPASS_INLINE inline __attribute__((always_inline))
// Full unrolling keeps a tile's accumulators in registers.
#define KVPASS_UNROLL _Pragma("GCC unroll 32")

namespace kvpass::KVPASS_VARIANT {

enum class BF16 : std::uint16_t {};
enum class F16 : std::uint16_t {};

}  // namespace kvpass::KVPASS_VARIANT
