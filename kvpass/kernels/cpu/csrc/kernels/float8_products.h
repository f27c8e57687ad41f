// Products with weights whose codes are E4M3 floats. No whole number of 8 or 16 bits holds those, so they are
// decoded to what Dot multiplies, and the inputs are not rounded to bytes.
//
// A span's products are summed from first to last, and the spans are scaled and added from first to last.
#pragma once

#include "linear.h"

namespace kvpass::KVPASS_VARIANT {

template <class Dot>
struct Float8Codes {
  using Register = typename Dot::Register;
  // The registers that a word's four inputs fill. Pairs hold the first and third, then the other two.
  static constexpr int kRegisters = sizeof(typename Dot::Element);
  // Decoded weights are 2^-116 times their values, so that zero needs no bias. These two make up for that.
  static constexpr float kInputFactor = 0x1p64f, kSumFactor = 0x1p52f;

  // What makes a magnitude's byte that of a float with 5 bits of exponent, in which none is subnormal.
  static KVPASS_INLINE Ints additions() {
    constexpr std::uint8_t table[16] = {0, 15, 22, 25, 28, 29, 30, 31, 32};
    return repeated(table);
  }

  static KVPASS_INLINE void decode(Ints words, Ints additions, Register* weights) {
    using Bytes = std::uint8_t __attribute__((vector_size(sizeof(Ints))));
    const Bytes magnitudes = Bytes(words) & 127, eight = Bytes{} + 8;
    const Bits normal =
        Bits(magnitudes + Bytes(look_up(additions, Ints(magnitudes < eight ? magnitudes : eight))));
    const Bits pairs[2] = {(normal << 4 & 0x0ff00ff0) | (Bits(words) << 8 & 0x80008000),
                           (normal >> 4 & 0x0ff00ff0) | (Bits(words) & 0x80008000)};
    KVPASS_UNROLL for (int i = 0; i < kRegisters; ++i) {
      const Bits bits = kRegisters == 2 ? pairs[i % 2]
                        : i < 2         ? pairs[i % 2] << 16
                                        : pairs[i % 2] & 0xffff0000;
      weights[i] = load_as<Register>(&bits);
    }
  }
};

template <class Dot>
class Float8Band {
  using Codes = Float8Codes<Dot>;
  using Register = typename Dot::Register;
  static constexpr int kRegisters = Codes::kRegisters;
  // Up to kFewTokens, each weight is decoded where it is multiplied. More tokens share a decoded span.
  static constexpr int kFewVectors = 4, kFewTokens = kAccumulators / 6;
  static constexpr int kManyTokens = kAccumulators / kPackedVectors;

 public:
  // A token's inputs for the longest span, which decoded fills a third of the L1 cache.
  struct Run {
    static constexpr Index kInputs = 256 / kRegisters;
    Register values[kInputs / Dot::kStep];

    void read(const float* x, Index available) {
      float scaled[kInputs];
      for (Index k = 0; k < kInputs; k += kLanes) {
        const Vec v = k < available ? load(x + k, available - k) * Codes::kInputFactor : Vec{};
        store(scaled + k, kRegisters == 2 ? in_pairs(v, std::make_integer_sequence<int, kLanes>{}) : v);
      }
      for (Index k = 0; k < kInputs; k += Dot::kStep) values[k / Dot::kStep] = Dot::read(scaled + k);
    }
  };

  // `x` is [run][token], from the slab's first run on.
  static void add_products(const BandSlab& slab, Index group, const Run* x, Index tokens) {
    const Index inputs = slab.chunks * kChunk, size = lesser(group, Run::kInputs);
    for (Index start = 0; start < inputs; start += size) {
      const Span span{start / 4, lesser(size, inputs - start) / 4, start / group};
      const char* at = reinterpret_cast<const char*>(x + start / Run::kInputs * tokens);
      at += start % Run::kInputs * kRegisters;
      if (tokens > kFewTokens) {
        add_many(slab, span, at, tokens);
      } else {
        with_count<kFewTokens>(tokens, [&](auto n) { add_few<n>(slab, span, at); });
      }
    }
  }

 private:
  struct Span {
    Index first_word, words, group;
  };

  template <int... Lane>
  static KVPASS_INLINE Vec in_pairs(Vec v, std::integer_sequence<int, Lane...>) {
    return Vec{v[(Lane & ~3) | (Lane & 1) << 1 | (Lane & 2) >> 1]...};
  }

  static KVPASS_INLINE void decode(const BandSlab& slab, Index vector, int r, Index word, Ints additions,
                                   Register* weights) {
    const Index panel = vector / kPanelVectors + r / kPanelVectors, at = word * kWordsBytes;
    const char* codes = slab.codes[panel] + at;
    if (r % kPanelVectors == 0) {
      slab.is_straight ? prefetch(slab.ahead[panel], at) : prefetch_to_l2(slab.ahead[panel], at);
      if (!slab.is_straight) prefetch(codes, kL1LeadBytes);
    }
    Codes::decode(load_as<Ints>(codes + r % kPanelVectors * sizeof(Ints)), additions, weights);
  }

  static KVPASS_INLINE Register input(const char* x, int token, int i) {
    const Ints repeated = Ints{} + load_as<std::int32_t>(x + token * sizeof(Run) + 4 * i);
    return load_as<Register>(&repeated);
  }

  template <int Tokens, int Vectors>
  static KVPASS_INLINE void add_up(const BandSlab& slab, const Span& span, Index vector, Index token,
                                   const Vec (&sums)[Tokens][Vectors]) {
    Vec* totals = slab.sums[token] + vector;
    KVPASS_UNROLL for (int r = 0; r < Vectors; ++r) {
      const Vec scales = slab.factors[vector + r].scales[span.group] * Codes::kSumFactor;
      KVPASS_UNROLL for (int t = 0; t < Tokens; ++t) {
        totals[t * kBandVectors + r] = madd(sums[t][r], scales, totals[t * kBandVectors + r]);
      }
    }
  }

  template <int Tokens>
  [[gnu::noinline]] static void add_few(const BandSlab& slab, const Span& span, const char* inputs) {
    const Ints additions = Codes::additions();
    for (Index vector = 0; vector < kBandVectors; vector += kFewVectors) {
      Vec sums[Tokens][kFewVectors];
      KVPASS_UNROLL for (int i = 0; i < Tokens * kFewVectors; ++i) sums[i / kFewVectors][i % kFewVectors] =
          Vec{};
      const char* x = inputs;
      for (Index word = span.first_word, end = word + span.words; word < end; ++word, x += 4 * kRegisters) {
        KVPASS_UNROLL for (int r = 0; r < kFewVectors; ++r) {
          Register w[kRegisters];
          decode(slab, vector, r, word, additions, w);
          KVPASS_UNROLL for (int i = 0; i < kRegisters; ++i) {
            KVPASS_UNROLL for (int t = 0; t < Tokens; ++t) {
              sums[t][r] = in_register(Dot::accumulate(w[i], input(x, t, i), sums[t][r]));
            }
          }
        }
      }
      add_up(slab, span, vector, 0, sums);
    }
  }

  // `weights` has kPackedVectors registers for each of a token's inputs or pairs.
  template <int Tokens>
  [[gnu::noinline]] static void add_tile(const BandSlab& slab, const Span& span, Index vector,
                                         const Register* weights, const char* x, Index token) {
    Vec sums[Tokens][kPackedVectors];
    KVPASS_UNROLL for (int i = 0; i < Tokens * kPackedVectors; ++i)
        sums[i / kPackedVectors][i % kPackedVectors] = Vec{};
    x += token * sizeof(Run);
    for (const char* end = x + 4 * kRegisters * span.words; x < end; x += 4, weights += kPackedVectors) {
      Register w[kPackedVectors];
      KVPASS_UNROLL for (int r = 0; r < kPackedVectors; ++r) w[r] = in_register(weights[r]);
      KVPASS_UNROLL for (int t = 0; t < Tokens; ++t) {
        const Register inputs = in_register(input(x, t, 0));
        KVPASS_UNROLL for (int r = 0; r < kPackedVectors; ++r) {
          sums[t][r] = in_register(Dot::accumulate(w[r], inputs, sums[t][r]));
        }
      }
    }
    add_up(slab, span, vector, token, sums);
  }

  [[gnu::noinline]] static void add_many(const BandSlab& slab, const Span& span, const char* x,
                                         Index tokens) {
    const Ints additions = Codes::additions();
    const Index size = ceil_div(tokens, ceil_div(tokens, kManyTokens));
    Register decoded[Run::kInputs / 4 * kRegisters][kPackedVectors];
    for (Index vector = 0; vector < kBandVectors; vector += kPackedVectors) {
      for (Index word = 0; word < span.words; ++word) {
        KVPASS_UNROLL for (int r = 0; r < kPackedVectors; ++r) {
          Register w[kRegisters];
          decode(slab, vector, r, span.first_word + word, additions, w);
          KVPASS_UNROLL for (int i = 0; i < kRegisters; ++i) decoded[word * kRegisters + i][r] = w[i];
        }
      }
      for (Index token = 0; token < tokens; token += size) {
        with_count<kManyTokens>(lesser(size, tokens - token),
                                [&](auto n) { add_tile<n>(slab, span, vector, decoded[0], x, token); });
      }
    }
  }
};

// With FloatDot, some of the linear's weights may have whole numbers for codes.
template <class Dot>
class Float8Products : public PackedProducts<VectorBand> {
  using Band = Float8Band<Dot>;
  using Run = typename Band::Run;
  static constexpr bool kMixes = std::is_same_v<Dot, FloatDot>;

  const Linear& op_;
  Index tokens_, runs_;
  Run* inputs_;  // [batch][run][token]
  BandRoom* room_;

 public:
  Float8Products(const Linear& op, Index tokens, Carver& shared, Carver& own)
      : PackedProducts(op, tokens, shared, own),
        op_(op),
        tokens_(tokens),
        runs_(ceil_div(op.weights[0].width, Run::kInputs)),
        inputs_(shared.take<Run>(runs_ * tokens)),
        room_(own.take<BandRoom>(1)) {}

  [[gnu::noinline]] void prepare(Index piece, const Group& group) const {
    const Index weights = op_.weights.size(), token = piece / weights, width = op_.weights[0].width;
    if constexpr (kMixes) {
      if (!has_float_codes(op_.weights[piece % weights])) PackedProducts::prepare(piece, group);
    }
    if (piece % weights) return;
    const Index first = token - token % batch, tokens = lesser(batch, tokens_ - first);
    for (Index run = 0, at = 0; run < runs_; ++run, at += Run::kInputs) {
      inputs_[first * runs_ + run * tokens + token - first].read(group.in(op_.x, width, token) + at,
                                                                 width - at);
    }
  }

  const float* multiply(Index weight, const Task& task, float* sums) const {
    if constexpr (kMixes) {
      if (!has_float_codes(op_.weights[weight])) return PackedProducts::multiply(weight, task, sums);
    }
    const Operand& matrix = op_.weights[weight];
    const Run* x = inputs_ + task.first_token * runs_;
    return sweep_bands(matrix, task.tokens, task.first, task.count, sums, stride, *room_, [&](Index slab) {
      Band::add_products(room_->slab, matrix.packing->group, x + slab * (kSlab / Run::kInputs) * task.tokens,
                         task.tokens);
    });
  }
};

}  // namespace kvpass::KVPASS_VARIANT
