// Reads a packed matrix: the levels of its codes, and its groups' scales and offsets. A row is a lane.
#pragma once

#include "tasks.h"

namespace kvpass::KVPASS_VARIANT {

constexpr int kPanelVectors = kPanel / kLanes, kChunkSteps = kChunk / 4;
constexpr Index kMostSpans = 2 * kSlab / kChunk;

// A chunk is `Size` runs of words. Codes that do not divide a byte are split: low bits first, then high.
template <int Size, bool HasLevels = false>
struct Codes {
  static constexpr int kBits = Size, kLargest = HasLevels ? 255 : (1 << Size) - 1;
  static constexpr int kLowBits = Size == 8 ? 8 : Size >= 4 ? 4 : 2;

  // The levels of inputs 4 * step to 4 * step + 3 of a chunk, a byte each.
  static KVPASS_INLINE Ints read(const char* chunk, int step, Ints levels) {
    Ints codes = part<kLowBits, 0>(chunk, step);
    if constexpr (Size > kLowBits) codes |= part<Size - kLowBits, kLowBits>(chunk, step);
    if constexpr (HasLevels) return look_up(levels, codes);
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

// Calls body(codes, halves). With `halves`, a chunk holds two spans.
template <class Body>
KVPASS_INLINE void with_codes(const Packing& packing, Body body) {
  constexpr std::true_type halves;
  constexpr std::false_type whole;
  switch (packing.bits) {
    case 2: return body(Codes<2>{}, halves);
    case 3: return body(Codes<3>{}, halves);
    case 4: return packing.has_levels ? body(Codes<4, true>{}, whole) : body(Codes<4>{}, whole);
    case 5: return body(Codes<5>{}, whole);
    case 6: return packing.span < kChunk ? body(Codes<6>{}, halves) : body(Codes<6>{}, whole);
    default: return body(Codes<8>{}, whole);
  }
}

KVPASS_INLINE Ints levels_of(const Packing& packing) {
  std::uint8_t repeated[sizeof(Ints)];
  for (Index i = 0; i < Index(sizeof repeated); i += 16) __builtin_memcpy(repeated + i, packing.levels, 16);
  return load_as<Ints>(repeated);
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

// Of a reordered matrix: the input that a column is multiplied with. It may be out of range.
KVPASS_INLINE Index input_of(const Operand& matrix, Index column) {
  return load_as<std::uint32_t>(static_cast<const char*>(matrix.data) + matrix.packing->order_at +
                                4 * column);
}

// One vector of rows' factors for each span of a slab.
struct Factors {
  Vec scales[kMostSpans], offsets[kMostSpans];

  void read(const Packing& packing, const char* slab, Index lane) {
    const auto number = [&](Index at, Index index) {
      const Index i = index * kPanel + lane;
      return packing.wide ? load_as<Vec>(slab + at + 4 * i)
                          : load(reinterpret_cast<const F16*>(slab + at) + i);
    };
    const auto bytes = [&](Index at, Index group) { return load_bytes(slab + at + group * kPanel + lane); };
    const auto widen = [](Ints x) { return __builtin_convertvector(x, Vec); };

    for (Index group = 0, span = 0, column = 0; column < kSlab; ++group) {
      Vec scale = number(0, packing.step_bits ? 0 : group), offset{};
      if (packing.step_bits) {
        const Ints steps = bytes(packing.steps_at, group);
        scale *= widen(packing.step_bits == 4 ? steps & 15 : (steps ^ 128) - 128);
      }
      if (packing.offsets == Offsets::zero_point) {
        offset = -scale * widen(bytes(packing.offset_steps_at, group));
      } else if (packing.offsets == Offsets::minimum) {
        offset = number(packing.minimums_at, packing.step_bits ? 0 : group);
        if (packing.step_bits == 4) offset *= widen(bytes(packing.steps_at, group) >> 4);
        if (packing.step_bits == 8) offset *= widen(bytes(packing.offset_steps_at, group));
      }
      for (const Index end = column + packing.group; column < end; column += packing.span, ++span) {
        scales[span] = scale;
        if (packing.offsets != Offsets::none) offsets[span] = offset;
      }
    }
  }
};

}  // namespace kvpass::KVPASS_VARIANT
