// Products of packed weights with tokens' rounded inputs, summed in one order for any number of tokens.
//
// A span's products are summed as integers, so exactly. In each slab the spans are scaled and added from
// first to last, and then their offsets are. Few tokens and many differ only in where codes are read.
#pragma once

#include "packed_grids.h"
#include "rounded_inputs.h"

namespace kvpass::KVPASS_VARIANT {

// The panels that are multiplied together. Each is a stream from memory.
constexpr Index kBandPanels = 4, kBand = kBandPanels * kPanel, kBandVectors = kBand / kLanes;

// So few tokens that their rounded inputs and their sums stay in the L2 cache.
constexpr Index kBatchTokens = 135;

constexpr Index kL1LeadBytes = 1024;

// One slab of a band.
struct BandSlab {
  Factors factors[kBandVectors];
  Ints levels;
  const char* codes[kBandPanels];
  Vec (*sums)[kBandVectors];  // by token
  Index chunks, span_steps;
  int group_shift;  // from a span to its group
  // As many bytes as the slab has are fetched from here on, spread evenly over all the work on it.
  const char* ahead[kBandPanels];
  Index bytes, bytes_a_chunk;
  bool is_straight;  // into the L1 cache
};

// A tile's vectors of rows. One token needs four, or each product would wait for the one before it.
template <int Tokens>
constexpr int kTileVectors = Tokens == 1 ? greater(4, kPackedVectors) : kPackedVectors;

// Adds one slab to the sums of a tile's rows, for the tokens from `token` on.
// Earlier tiles have fetched `fetched` bytes ahead.
template <class Codes, class Dot, int Tokens>
[[gnu::noinline]] void packed_tile(const BandSlab& slab, Index vector, const RoundedSlab* x, Index token,
                                   Index fetched) {
  constexpr int kVectors = kTileVectors<Tokens>, kPanels = kVectors / kPanelVectors;
  // Steps in a turn of the loop. There are many of these tiles, and each unrolled step takes time to compile.
  constexpr int kFit = kUnrolledProducts / (Tokens * kVectors);
  constexpr int kSteps = greater(Codes::kPeriod, kFit >= 4 ? 4 : kFit >= 1 ? 2 : 1);
  constexpr int kRun = Codes::kHalves ? kSteps / 2 : kSteps;
  constexpr Index kChunkBytes = Codes::kBits * kWordsBytes;
  const Index panel = vector / kPanelVectors;
  Vec* totals = slab.sums[token] + vector;
  // A Dot that centres its levels finds them centred in the table, and the two flips below cancel.
  constexpr std::int32_t kFlip = Codes::kHasLevels ? std::int32_t(0x01010101u * Dot::kBias) : 0;
  const Ints levels = slab.levels ^ kFlip;
  Ints sums[Tokens][kVectors];
  x += token;

  const auto start = [&](Index span) __attribute__((always_inline)) {
    KVPASS_UNROLL for (int t = 0; t < Tokens; ++t) {
      KVPASS_UNROLL for (int r = 0; r < kVectors; ++r) sums[t][r] = Dot::start(x[t].spans[span].first);
    }
  };
  const auto accumulate = [&](std::size_t first, int from) __attribute__((always_inline)) {
    KVPASS_UNROLL for (int step = from; step < from + kRun; ++step) {
      Ints w[kVectors];
      KVPASS_UNROLL for (int r = 0; r < kVectors; ++r) {
        const char* codes = slab.codes[panel + r / kPanelVectors] + r % kPanelVectors * sizeof(Ints);
        w[r] = in_register(Codes::read(codes + first * (kChunkBytes / kChunkSteps), step, levels)) ^ kFlip;
      }
      KVPASS_UNROLL for (int t = 0; t < Tokens; ++t) {
        const Ints inputs = in_register(Ints{} + load_as<std::int32_t>(x[t].codes + 4 * first + 4 * step));
        KVPASS_UNROLL for (int r = 0; r < kVectors; ++r) {
          sums[t][r] = in_register(Dot::accumulate(w[r], inputs, sums[t][r]));
        }
      }
    }
  };
  const auto add_up = [&](Index span) __attribute__((always_inline)) {
    const Index group = span >> slab.group_shift;
    // Hidden, or the compiler would keep these from span to span, in registers that it lacks.
    if constexpr (2 * Tokens * kVectors > kAccumulators) asm volatile("" : "+r"(totals));
    KVPASS_UNROLL for (int r = 0; r < kVectors; ++r) {
      const Vec scales = slab.factors[vector + r].scales[group];
      KVPASS_UNROLL for (int t = 0; t < Tokens; ++t) {
        const Vec sum = __builtin_convertvector(Dot::total(sums[t][r], x[t].spans[span].first), Vec);
        Vec& total = totals[t * kBandVectors + r];
        total = madd(sum, scales * x[t].spans[span].scale, total);
      }
    }
  };
  const auto fetch_ahead = [&](Index chunk) __attribute__((always_inline)) {
    const Index begin = fetched + chunk * slab.bytes_a_chunk;
    const Index end = lesser(slab.bytes, begin + slab.bytes_a_chunk);
    if (slab.is_straight) {
      for (Index at = begin; at < end; at += kCacheLine) {
        KVPASS_UNROLL for (int p = 0; p < kPanels; ++p) prefetch(slab.ahead[panel + p], at);
      }
      return;
    }
    for (Index at = begin; at < end; at += kCacheLine) {
      KVPASS_UNROLL for (int p = 0; p < kPanels; ++p) prefetch_to_l2(slab.ahead[panel + p], at);
    }
    if (token == 0) {
      KVPASS_UNROLL for (int i = 0; i < kPanels * Codes::kBits; ++i) {
        prefetch(slab.codes[panel + i % kPanels],
                 chunk * kChunkBytes + i / kPanels * kCacheLine + kL1LeadBytes);
      }
    } else if (vector == 0) {
      KVPASS_UNROLL for (int t = 0; t < Tokens; ++t) prefetch(x + Tokens + t, chunk * kCacheLine);
    }
  };

  for (std::size_t step = 0, span = 0, steps = slab.chunks * kChunkSteps; step < steps; ++span) {
    start(span);
    // Codes of 2 bits have one span in a period.
    const std::size_t end = step + (Codes::kHalves || Codes::kBits == 2 ? kSteps : slab.span_steps);
    do {
      if (kSteps == kChunkSteps || step % kChunkSteps == 0) fetch_ahead(step / kChunkSteps);
      accumulate(step, 0);
      if constexpr (Codes::kHalves) add_up(span++), start(span), accumulate(step, kRun);
    } while ((step += kSteps) < end);
    add_up(span);
  }
}

struct BandRoom {
  BandSlab slab;
  Ints bytes[kBandPanels][kSlab / 4][kPanelVectors];
  Vec sums[round_up(kBatchTokens, 16)][kBandVectors];
  ExpandedSlab expanded[kBandPanels];

  // Decodes the slab's codes once for all tokens, and points the slab at the bytes that to_byte() makes of
  // them.
  template <class Stored, class ToByte>
  KVPASS_INLINE void decode(ToByte to_byte) {
    const Ints levels = slab.levels;
    for (Index p = 0; p < kBandPanels; ++p) {
      const char* codes = slab.codes[p];
      for (Index chunk = 0, chunks = slab.chunks; chunk < chunks;
           ++chunk, codes += Stored::kBits * kWordsBytes) {
        KVPASS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          Ints words[kChunkSteps];
          KVPASS_UNROLL for (int i = 0; i < kChunkSteps; ++i) words[i] =
              to_byte(Stored::read(codes + v * sizeof(Ints), i, levels));
          KVPASS_UNROLL for (int i = 0; i < kChunkSteps; ++i) bytes[p][chunk * kChunkSteps + i][v] = words[i];
        }
      }
      slab.codes[p] = reinterpret_cast<const char*>(bytes[p]);
    }
  }
};

// Adds a slab's spans to a band's sums, in vector registers.
class VectorBand {
 public:
  using Room = BandRoom;
  static constexpr Index kTokens = kPackedTokens, kTaskBands = 2;

  VectorBand(const Packing&, Index tokens) : tokens_(tokens) {}

  template <class Stored>
  void add_products(Room& room, const RoundedSlab* x) const {
    using Dot = ByteDot<Stored::kLargest>;
    if constexpr (Stored::kBits < 8) {
      if constexpr (kDecodesInTiles) {
        if (tokens_ <= kFewTokens) return add_tiles<Stored, Dot>(room.slab, x);
      }
      room.decode<Stored>([](Ints levels) { return levels; });
    }
    add_tiles<Codes<8>, Dot>(room.slab, x);
  }

 private:
  // Up to this many tokens, decoding the codes in each tile costs less than storing them as bytes.
  static constexpr Index kFewTokens = 4 * kPackedTokens;
  // Where a product takes a dozen instructions, that gains too little to compile tiles for each kind of code.
  static constexpr bool kDecodesInTiles = kUnrolledProducts > 4;

  template <class Stored, class Dot>
  void add_tiles(BandSlab& band, const RoundedSlab* x) const {
    const Index tiles = ceil_div(tokens_, kPackedTokens), size = ceil_div(tokens_, tiles);
    band.bytes_a_chunk = round_up(ceil_div(band.bytes, tiles * band.chunks), kCacheLine);
    for (Index token = 0, fetched = 0; token < tokens_; token += size) {
      with_count<kPackedTokens>(lesser(size, tokens_ - token), [&](auto n) {
        for (Index vector = 0; vector < kBandVectors; vector += kTileVectors<n>) {
          packed_tile<Stored, Dot, n>(band, vector, x, token, fetched);
        }
      });
      fetched += band.chunks * band.bytes_a_chunk;
    }
  }

  Index tokens_;
};

// Goes through `count` rows, band by band. For each slab of a band, add(slab) adds its products to the room's
// sums. Returns the rows' sums, which lie within `sums`. Its rows need kBand columns to spare.
template <class Add>
KVPASS_INLINE const float* sweep_bands(const Operand& weight, Index tokens, Index first, Index count,
                                       float* sums, Index stride, BandRoom& room, Add add) {
  // With more than two tokens, the reads that are in flight must also last through their arithmetic.
  constexpr Index kLeadBytes = 3072, kLongLeadBytes = 6144;
  const Packing& packing = *weight.packing;
  first += packing.first_row;
  const Index first_panel = first / kPanel, panels = ceil_div(first + count, kPanel) - first_panel;
  // A band's panels come from far-apart runs: a few long streams are what a prefetcher follows best.
  const Index run = ceil_div(panels, kBandPanels);
  const bool is_straight = streams_into_l1 && tokens <= 4 * kPackedTokens;
  // Several tiles of tokens share the fetching, and the first needs all of the next slab.
  const Index straight_lead = tokens > kPackedTokens ? packing.slab_bytes + 512 : kStraightLeadBytes;
  const Index lead = is_straight ? straight_lead : tokens > 2 ? kLongLeadBytes : kLeadBytes;
  const auto start_of = [&](Index p, Index i, Index slab) {
    return slab_of(weight, first_panel + lesser(p * run + i, panels - 1), slab);
  };
  for (Index at = 0; at < lead; at += kCacheLine) {
    for (Index p = 0; p < kBandPanels; ++p) prefetch_to_l2(start_of(p, 0, 0), at);
  }

  BandSlab& band = room.slab;
  band.levels = levels_of(packing);
  band.sums = room.sums;
  band.is_straight = is_straight;
  band.span_steps = packing.span / 4;
  band.group_shift = __builtin_ctzll(packing.group / packing.span);
  for (Index token = 0; token < tokens; ++token) {
    KVPASS_UNROLL for (int v = 0; v < kBandVectors; ++v) room.sums[token][v] = Vec{};
  }
  for (Index i = 0; i < run; ++i) {
    for (Index slab = 0; slab * kSlab < packing.columns; ++slab) {
      band.chunks = inputs_in(packing, slab) / kChunk;
      band.bytes = packing.codes_at + band.chunks * packing.bits * kWordsBytes;
      for (Index p = 0; p < kBandPanels; ++p) {
        const char* start = start_of(p, i, slab);
        for (Index v = 0; v < kPanelVectors; ++v) {
          band.factors[p * kPanelVectors + v].read(packing, start, v * kLanes);
        }
        band.codes[p] = packing.index_bits ? room.expanded[p].expand(weight, start, band.chunks)
                                           : start + packing.codes_at;
        band.ahead[p] = start + lead;
      }
      add(slab);
    }
    for (Index token = 0; token < tokens; ++token) {
      KVPASS_UNROLL for (int v = 0; v < kBandVectors; ++v) {
        const Index panel = v / kPanelVectors * run + i;
        store(sums + token * stride + panel * kPanel + v % kPanelVectors * kLanes, room.sums[token][v]);
        room.sums[token][v] = Vec{};
      }
    }
  }
  return sums + first % kPanel;
}

template <class Band>
class PackedMatmul {
  static_assert(round_up(kBatchTokens, Band::kTokens) <= std::extent_v<decltype(BandRoom::sums)>);

 public:
  static Index slabs_of(Index columns) { return ceil_div(columns, kSlab); }

  // `inputs` is [slab][token].
  PackedMatmul(const Operand& weight, Index tokens, RoundedSlab* inputs)
      : weight_(weight), packing_(*weight.packing), tokens_(tokens), inputs_(inputs) {}

  void round_inputs(const float* x, Index token, Index order = 0) const {
    Index bias = 0;
    with_codes(packing_, [&](auto codes) { bias = ByteDot<codes.kLargest>::kBias; });
    for (Index slab = 0; slab < slabs_of(packing_.columns); ++slab) {
      for (Index at = 0; at < 4 * kSlab; at += kCacheLine) prefetch(x + (slab + 1) * kSlab, at);
      inputs_[slab * tokens_ + token].round(x, weight_, order, slab, packing_.zero - bias);
    }
  }

  // Those that multiply() reads.
  ReadAhead streams_of(Index first, Index count) const {
    static_assert(ReadAhead::kStreams == kBandPanels);
    first += packing_.first_row;
    const Index first_panel = first / kPanel, panels = ceil_div(first + count, kPanel) - first_panel;
    const Index run = ceil_div(panels, kBandPanels);
    ReadAhead ahead{{}, 0, run * packing_.panel_bytes};
    for (Index p = 0; p < kBandPanels; ++p) {
      ahead.streams[p] = std::uintptr_t(slab_of(weight_, first_panel + lesser(p * run, panels - 1), 0));
    }
    return ahead;
  }

  // As sweep_bands() has it.
  const float* multiply(Index first, Index count, float* sums, Index stride,
                        typename Band::Room& room) const {
    const Band multiplier(packing_, tokens_);
    return sweep_bands(weight_, tokens_, first, count, sums, stride, room, [&](Index slab) {
      const RoundedSlab* x = inputs_ + slab * tokens_;
      with_codes(packing_, [&](auto codes) { multiplier.template add_products<decltype(codes)>(room, x); });
      if (packing_.offsets != Offsets::none) add_offsets(room.slab, x);
    });
  }

 private:
  void add_offsets(const BandSlab& band, const RoundedSlab* x) const {
    const Index spans = band.chunks * kChunk / packing_.span;
    for (Index token = 0; token < tokens_; ++token) {
      Vec totals[kBandVectors];
      KVPASS_UNROLL for (int v = 0; v < kBandVectors; ++v) totals[v] = band.sums[token][v];
      for (Index span = 0; span < spans; ++span) {
        const Vec sum = splat(x[token].spans[span].sum);
        KVPASS_UNROLL for (int v = 0; v < kBandVectors; ++v) {
          totals[v] = madd(band.factors[v].offsets[span >> band.group_shift], sum, totals[v]);
        }
      }
      KVPASS_UNROLL for (int v = 0; v < kBandVectors; ++v) band.sums[token][v] = totals[v];
    }
  }

  const Operand& weight_;
  const Packing& packing_;
  Index tokens_;
  RoundedSlab* inputs_;
};

}  // namespace kvpass::KVPASS_VARIANT
