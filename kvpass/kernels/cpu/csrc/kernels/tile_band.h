// Adds a slab's spans to a band's sums on AMX's tiles, to the bit as VectorBand does.
//
// A panel's decoded words are already a right factor, and 16 tokens' rounded inputs a left one. One
// instruction sums a span. Scaling the sums takes longer than that, so the tiles run one round ahead of the
// vectors.
#pragma once

#include "packed_matmul.h"
#include "tile_loops.h"

namespace kvpass::KVPASS_VARIANT {

class TileBand {
  static constexpr int kRoundSpans = 2, kRoundPanels = 2;

 public:
  struct Room : BandRoom {
    Ints products[kRoundSpans][kRoundPanels][kSide];  // by token
  };
  static constexpr Index kTokens = kSide;
  // Nothing fetches the start of a task's weights ahead, and tiles would get through a short one too soon.
  static constexpr Index kTaskBands = 6;

  // A tile takes as long for one token as for 16, and as long for a short span as for a long one.
  static bool gains(const Packing& packing, Index tokens) { return tokens * packing.span >= 512; }

  // Whether its levels are still bytes without their zero. Those of every checkpoint's format are.
  static bool reads(const Packing& packing) {
    return packing.zero == 0 || (packing.zero <= 128 && packing.largest - packing.zero <= 127);
  }

  TileBand(const Packing& packing, Index tokens)
      : span_(packing.span), zero_(packing.zero), tokens_(tokens), height_(lesser(tokens, kSide)) {
    configure_tiles(height_, span_ / 4, kPanel);
  }

  template <class Stored>
  void add_products(Room& room, const RoundedSlab* x) const {
    using Bytes = std::uint8_t __attribute__((vector_size(sizeof(Ints))));
    room.decode<Stored>([zero = zero_](Ints levels) { return Ints(Bytes(levels) - zero); });
    add_rounds(room, x);
  }

 private:
  // One or two spans of two panels, for the tile of tokens that starts at `token`.
  struct Round {
    Index token, panel, span, spans;
  };

  // The last tile overlaps the one before it, so that it ends with the tokens.
  Index top_of(const Round& round) const { return lesser(round.token, tokens_ - height_); }

  [[gnu::noinline]] void add_rounds(Room& room, const RoundedSlab* x) const {
    const BandSlab& band = room.slab;
    const Index spans = band.chunks * kChunk / span_, turns = ceil_div(spans, kRoundSpans);
    // Each round fetches its share of its panels' next slab, and of the next tile's inputs.
    const Index of_codes = round_up(ceil_div(band.bytes, ceil_div(tokens_, kSide) * turns), kCacheLine);
    const Index of_inputs =
        round_up(ceil_div(kSide * sizeof(RoundedSlab), kBandPanels / kRoundPanels * turns), kCacheLine);
    Round last{};
    for (Index token = 0, fetched = 0; token < tokens_; token += kSide) {
      Index input = kSide * sizeof(RoundedSlab);
      for (Index span = 0; span < spans; span += kRoundSpans, fetched += of_codes) {
        for (Index panel = 0; panel < kBandPanels; panel += kRoundPanels) {
          const Round round{token, panel, span, lesser(kRoundSpans, spans - span)};
          multiply(round, band, x);
          for (Index at = fetched, end = lesser(at + of_codes, band.bytes); at < end; at += kCacheLine) {
            KVPASS_UNROLL for (int p = 0; p < kRoundPanels; ++p) prefetch_to_l2(band.ahead[panel + p], at);
          }
          for (const Index end = input + of_inputs; input < end; input += kCacheLine)
            prefetch(x + token, input);
          if (last.spans) scale(last, room, x);
          for_each_sum(
              round, [&](auto sum, auto s, auto p) { tiles::store<sum>(room.products[s][p], sizeof(Ints)); });
          last = round;
        }
      }
    }
    scale(last, room, x);
  }

  // Calls body(the register, span, panel), counted from the round's first.
  template <class Body>
  static KVPASS_INLINE void for_each_sum(const Round& round, Body body) {
    unrolled<kRoundSpans>([&](auto s) __attribute__((always_inline)) {
      if (s >= round.spans) return;
      unrolled<kRoundPanels>([&](auto p) __attribute__((always_inline)) {
        body(Count<kSums + decltype(s)::value * kRoundPanels + p>{}, s, p);
      });
    });
  }

  // The inputs stay in their registers for all of the band's panels.
  KVPASS_INLINE void multiply(const Round& round, const BandSlab& band, const RoundedSlab* x) const {
    const Index size = span_;
    const std::int8_t* inputs = x[top_of(round)].codes;
    const bool is_signed = zero_ != 0;
    for_each_sum(round, [&](auto sum, auto s, auto p) __attribute__((always_inline)) {
      constexpr int kInputs = kLeft + s, kLevels = kRight + p;
      const Index first = (round.span + s) * size;
      tiles::zero<sum>();
      if (round.panel + p == 0) tiles::load<kInputs>(inputs + first, sizeof(RoundedSlab));
      tiles::load<kLevels>(band.codes[round.panel + p] + first * kPanel, kWordsBytes);
      is_signed ? tiles::multiply_signed<sum, kInputs, kLevels>()
                : tiles::multiply_unsigned<sum, kInputs, kLevels>();
    });
  }

  KVPASS_INLINE void scale(const Round& round, Room& room, const RoundedSlab* x) const {
    with_count<kRoundSpans>(round.spans, [&](auto spans) __attribute__((always_inline)) {
      constexpr int kSpans = spans;
      const Index top = top_of(round), end = top + height_, panel = round.panel, first = round.span;
      Vec scales[kSpans][kRoundPanels];
      KVPASS_UNROLL for (int s = 0; s < kSpans; ++s) {
        KVPASS_UNROLL for (int p = 0; p < kRoundPanels; ++p) {
          scales[s][p] = room.slab.factors[panel + p].scales[(first + s) >> room.slab.group_shift];
        }
      }
      for (Index token = round.token; token < end; ++token) {
        Vec of_inputs[kSpans];
        KVPASS_UNROLL for (int s = 0; s < kSpans; ++s) of_inputs[s] = splat(x[token].spans[first + s].scale);
        KVPASS_UNROLL for (int p = 0; p < kRoundPanels; ++p) {
          Vec total = room.sums[token][panel + p];
          KVPASS_UNROLL for (int s = 0; s < kSpans; ++s) {
            const Vec sum = __builtin_convertvector(room.products[s][p][token - top], Vec);
            total = madd(sum, scales[s][p] * of_inputs[s], total);
          }
          room.sums[token][panel + p] = total;
        }
      }
    });
  }

  Index span_;
  std::uint8_t zero_;
  Index tokens_, height_;
};

}  // namespace kvpass::KVPASS_VARIANT
