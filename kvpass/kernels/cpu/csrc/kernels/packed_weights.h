// Reads a packed matrix: the levels of its codes, and its groups' scales and offsets. A row is a lane.
#pragma once

#include "../ops/products.h"
#include "tasks.h"

namespace kvpass::KVPASS_VARIANT {

constexpr int kPanelVectors = kPanel / kLanes, kChunkSteps = kChunk / 4;
constexpr Index kMostSpans = 2 * kSlab / kChunk;

// A chunk is `Size` runs of words. Codes that do not divide a byte are split: low bits first, then high.
// If they have levels, none is above `Top`. With `Halves`, a period holds two spans.
template <int Size, int Top = 0, bool Halves = false>
struct Codes {
  static constexpr int kBits = Size, kLargest = Top ? Top : (1 << Size) - 1;
  static constexpr int kLowBits = Size == 8 ? 8 : Size >= 4 ? 4 : 2;

  static constexpr bool kHalves = Halves, kHasLevels = Top > 0;
  // After so many steps, the same shifts repeat a fixed number of bytes further on.
  static constexpr int kPeriod = Size == kLowBits ? 8 / Size : kChunkSteps;

  // The levels of inputs 4 * step to 4 * step + 3, a byte each, from the start of a chunk or of a period.
  static KVPASS_INLINE Ints read(const char* chunk, int step, Ints levels) {
    Ints codes = part<kLowBits, 0>(chunk, step);
    if constexpr (Size > kLowBits) codes |= part<Size - kLowBits, kLowBits>(chunk, step);
    if constexpr (Top > 0) return look_up(levels, codes);
    return codes;
  }

  template <int Width, int At>
  static KVPASS_INLINE Ints part(const char* chunk, int step) {
    const int from = step * Width % 8;
    const Bits words = load_as<Bits>(chunk + (At + step * Width / 8) * kWordsBytes);
    return Ints((from > At ? words >> (from - At) : words << (At - from)) &
                0x01010101u * (((1u << Width) - 1) << At));
  }
};

// Where small levels are multiplied as any are, they share those kernels.
constexpr int kSmallLevels = std::is_same_v<ByteDot<127>, ByteDot<255>> ? 255 : 127;

template <class Body>
KVPASS_INLINE void with_codes(const Packing& packing, Body body) {
  switch (packing.code_bits) {
    case 2: return body(Codes<2>{});
    case 3: return body(Codes<3, 0, true>{});
    case 4:
      if (!packing.has_levels) return body(Codes<4>{});
      return packing.largest < 128 ? body(Codes<4, kSmallLevels>{}) : body(Codes<4, 255>{});
    case 5: return body(Codes<5>{});
    case 6: return packing.span < kChunk ? body(Codes<6, 0, true>{}) : body(Codes<6>{});
    default: return body(Codes<8>{});
  }
}

// A table for look_up().
KVPASS_INLINE Ints repeated(const std::uint8_t (&table)[16]) {
  std::uint8_t bytes[sizeof(Ints)];
  for (Index i = 0; i < Index(sizeof bytes); i += 16) __builtin_memcpy(bytes + i, table, 16);
  return load_as<Ints>(bytes);
}

KVPASS_INLINE Ints levels_of(const Packing& packing) { return repeated(packing.levels); }

inline bool has_float_codes(const Operand& matrix) { return matrix.packing && matrix.packing->float_codes; }

// Whether all its weights are packed, with whole numbers for levels and at most one order.
inline bool multiplies_bytes(const Linear& op) {
  for (const Operand& weight : op.weights) {
    if (!weight.packing || weight.packing->float_codes || weight.packing->orders) return false;
  }
  return true;
}

KVPASS_INLINE const char* slab_of(const Operand& matrix, Index panel, Index slab) {
  const Packing& packing = *matrix.packing;
  return static_cast<const char*>(matrix.data) + packing.panels_at + panel * packing.panel_bytes +
         slab * packing.slab_bytes;
}

KVPASS_INLINE Index inputs_in(const Packing& packing, Index slab) {
  return lesser(kSlab, packing.padded_columns - slab * kSlab);
}

// Of a rotated matrix: what each input is multiplied by before the rotation.
KVPASS_INLINE Vec input_factors(const Operand& matrix, Index column) {
  return load(static_cast<const BF16*>(matrix.data) + column);
}

// Of a reordered matrix: the number of a stored row's order.
KVPASS_INLINE Index order_of(const Operand& matrix, Index row) {
  const Packing& packing = *matrix.packing;
  if (!packing.orders) return 0;
  const char* numbers = slab_of(matrix, row / kPanel, 0) + packing.order_numbers_at;
  return lesser(load_as<std::uint16_t>(numbers + 2 * (row % kPanel)), packing.orders - 1);
}

// Of a reordered matrix: for each column, in 4 bytes, the input that it is multiplied with. It may be out of
// range.
KVPASS_INLINE const char* inputs_of(const Operand& matrix, Index order) {
  const Packing& packing = *matrix.packing;
  return static_cast<const char*>(matrix.data) + packing.order_at + 4 * order * packing.padded_columns;
}

// Of an E4M3 float in each lane's low byte.
KVPASS_INLINE Vec float8_value(Ints byte) {
  const Ints magnitude = byte & 127, normal = (magnitude << 20) + (120 << 23);
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Vec) * 0x1p-9f);
  return Vec(Bits(magnitude < 8 ? subnormal : normal) | Bits(byte & 128) << 24);
}

// One vector of rows' factors for each group of a slab.
struct Factors {
  Vec scales[kMostSpans], offsets[kMostSpans];

  KVPASS_INLINE void read(const Packing& packing, const char* slab, Index lane) {
    const Index groups = kSlab >> __builtin_ctzll(packing.group);
    const auto number = [wide = packing.wide, lane](const char* field, Index group) {
      const Index i = group * kPanel + lane;
      return wide ? load_as<Vec>(field + 4 * i) : load(reinterpret_cast<const F16*>(field) + i);
    };
    const auto widen = [](Ints x) { return __builtin_convertvector(x, Vec); };
    const char *minimums = slab + packing.minimums_at, *steps = slab + packing.steps_at + lane;
    const char* offset_steps = slab + packing.offset_steps_at + lane;

    if (packing.powers) {
      // The two smallest are denormal, and so zero to the kernels.
      for (Index g = 0; g < groups; ++g) scales[g] = Vec(load_bytes(slab + g * kPanel + lane) << 23) * 0.5f;
      return;
    }
    if (packing.index_bits) {
      const Vec eighth = number(slab, 0) * 0.125f;
      for (Index g = 0; g < groups; g += 2) {
        const Ints both = load_bytes(steps + g / 2 * kPanel);
        scales[g] = eighth * widen(2 * (both & 15) + 1), scales[g + 1] = eighth * widen(both >> 3 | 1);
      }
      return;
    }
    if (packing.step_bits == 4) {
      const Vec scale = number(slab, 0), minimum = number(minimums, 0);
      for (Index g = 0; g < groups; ++g) {
        const Ints both = load_bytes(steps + g * kPanel);
        scales[g] = scale * widen(both & 15), offsets[g] = minimum * widen(both >> 4);
      }
      return;
    }
    if (packing.float_steps) {
      const Vec scale = number(slab, 0);
      for (Index g = 0; g < groups; ++g) scales[g] = scale * float8_value(load_bytes(steps + g * kPanel));
    } else if (packing.step_bits) {
      const Vec scale = number(slab, 0);
      for (Index g = 0; g < groups; ++g)
        scales[g] = scale * widen((load_bytes(steps + g * kPanel) ^ 128) - 128);
    } else {
      for (Index g = 0; g < groups; ++g) scales[g] = number(slab, g);
    }
    if (packing.offsets == Offsets::zero_point) {
      for (Index g = 0; g < groups; ++g)
        offsets[g] = -scales[g] * widen(load_bytes(offset_steps + g * kPanel));
    } else if (packing.offsets == Offsets::minimum && packing.step_bits) {
      const Vec minimum = number(minimums, 0);
      for (Index g = 0; g < groups; ++g) offsets[g] = minimum * widen(load_bytes(offset_steps + g * kPanel));
    } else if (packing.offsets == Offsets::minimum) {
      for (Index g = 0; g < groups; ++g) offsets[g] = number(minimums, g);
    }
  }
};

}  // namespace kvpass::KVPASS_VARIANT
