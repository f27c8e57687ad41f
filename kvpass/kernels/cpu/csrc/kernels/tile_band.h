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
  static constexpr int kRoundSpans = 4;

 public:
  struct Room : BandRoom {
    Ints products[kRoundSpans][kSide];  // by token
  };
  static constexpr Index kTokens = kSide;

  // A tile takes as long for one token as for 16, and as long for a short span as for a long one.
  static bool gains(const Packing& packing, Index tokens) { return tokens * packing.span >= 512; }

  // Whether its levels are still bytes without their zero. Those of every checkpoint's format are.
  static bool reads(const Packing& packing) {
    const Index largest = packing.has_levels ? 255 : (1 << packing.bits) - 1;
    return packing.zero == 0 || (packing.zero <= 128 && largest - packing.zero <= 127);
  }

  TileBand(const Packing& packing, Index tokens)
      : span_(packing.span), zero_(packing.zero), tokens_(tokens), height_(lesser(tokens, kSide)) {
    configure_tiles(height_, span_ / 4, kPanel);
  }

  template <class Stored, bool>
  void add_products(Room& room, const RoundedSlab* x) const {
    using Bytes = std::uint8_t __attribute__((vector_size(sizeof(Ints))));
    room.decode<Stored>([zero = zero_](Ints levels) { return Ints(Bytes(levels) - zero); });
    add_rounds(room, x);
  }

 private:
  // Up to four spans of one panel, for the tile of tokens that starts at `token`.
  struct Round {
    Index token, panel, span, spans;
  };

  // The last tile overlaps the one before it, so that it ends with the tokens.
  Index top_of(const Round& round) const { return lesser(round.token, tokens_ - height_); }

  [[gnu::noinline]] void add_rounds(Room& room, const RoundedSlab* x) const {
    const BandSlab& band = room.slab;
    const Index spans = band.chunks * kChunk / span_;
    const Index share = round_up(ceil_div(band.bytes, ceil_div(tokens_, kSide)), kCacheLine);
    Round last{};
    for (Index token = 0, fetched = 0; token < tokens_; token += kSide, fetched += share) {
      for (Index panel = 0; panel < kBandPanels; ++panel) {
        for (Index span = 0; span < spans; span += kRoundSpans) {
          const Round round{token, panel, span, lesser(kRoundSpans, spans - span)};
          multiply(round, band, x);
          if (last.spans) scale(last, room, x);
          unrolled<kRoundSpans>([&](auto s) {
            if (s < round.spans) tiles::store<kSums + s>(room.products[s], sizeof(Ints));
          });
          last = round;
        }
        for (Index at = fetched; at < lesser(fetched + share, band.bytes); at += kCacheLine) {
          prefetch_to_l2(band.ahead[panel], at);
        }
        // Each panel fetches its share of the next tile's inputs.
        constexpr Index kInputBytes = kSide / kBandPanels * sizeof(RoundedSlab);
        KVPASS_UNROLL for (Index at = 0; at < kInputBytes; at += kCacheLine) {
          prefetch(x + token, (kBandPanels + panel) * kInputBytes + at);
        }
      }
    }
    scale(last, room, x);
  }

  KVPASS_INLINE void multiply(const Round& round, const BandSlab& band, const RoundedSlab* x) const {
    const Index size = span_;
    const std::int8_t* inputs = x[top_of(round)].codes + round.span * size;
    const char* levels = band.codes[round.panel] + round.span * size * kPanel;
    const bool is_signed = zero_ != 0;
    unrolled<kRoundSpans>([&](auto s) __attribute__((always_inline)) {
      if (s >= round.spans) return;
      constexpr int kSum = kSums + s, kInputs = kLeft + s % 2, kLevels = kRight + s % 2;
      tiles::zero<kSum>();
      tiles::load<kInputs>(inputs + s * size, sizeof(RoundedSlab));
      tiles::load<kLevels>(levels + s * size * kPanel, kWordsBytes);
      is_signed ? tiles::multiply_signed<kSum, kInputs, kLevels>()
                : tiles::multiply_unsigned<kSum, kInputs, kLevels>();
    });
  }

  KVPASS_INLINE void scale(const Round& round, Room& room, const RoundedSlab* x) const {
    with_count<kRoundSpans>(round.spans, [&](auto spans) __attribute__((always_inline)) {
      constexpr int kSpans = spans;
      Vec scales[kSpans];
      KVPASS_UNROLL for (int s = 0; s < kSpans; ++s) {
        scales[s] = room.slab.factors[round.panel].scales[(round.span + s) >> room.slab.group_shift];
      }
      const Index top = top_of(round), end = top + height_, panel = round.panel, first = round.span;
      for (Index token = round.token; token < end; ++token) {
        Vec total = room.sums[token][panel];
        KVPASS_UNROLL for (int s = 0; s < kSpans; ++s) {
          const Vec sum = __builtin_convertvector(room.products[s][token - top], Vec);
          total = madd(sum, scales[s] * x[token].spans[first + s].scale, total);
        }
        room.sums[token][panel] = total;
      }
    });
  }

  Index span_;
  std::uint8_t zero_;
  Index tokens_, height_;
};

}  // namespace kvpass::KVPASS_VARIANT
