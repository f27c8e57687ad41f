// Quantises each block that a step fills, but for a sequence's first.
#pragma once

#include "sealed_record.h"
#include "store_kv.h"

namespace kvpass::KVPASS_VARIANT {

class Sealer {
 public:
  Sealer(const LayerKV& kv, Carver& own)
      : kv_(kv),
        format_(kv.bits, kv.key_size, kv.value_size),
        width_(round_up(greater(kv.key_size, kv.value_size), kLanes)),
        x_(own.take<float>(kBlockSize * width_)),
        ranks_(own.take<Ints>(width_ / kLanes)),
        harm_(own.take<float>(width_)) {}

  template <class T>
  void seal(Index block, Index kv_head, const Record& record) const {
    const SealedFormat& format = record.format;
    std::uint8_t* key_codes = record.codes<std::uint8_t>(kKeys);
    __builtin_memset(key_codes, 0, format.record_bytes - format.codes[kKeys]);

    __builtin_memset(x_, 0, kBlockSize * width_ * sizeof(float));
    const T* keys = block_keys<T>(kv_, block, kv_head);
    for (Index j = 0; j < kv_.key_size; ++j) {
      for (Index token = 0; token < kBlockSize; token += kLanes) {
        const Vec run = load(keys + j * kBlockSize + token);
        for (int i = 0; i < kLanes; ++i) x_[(token + i) * width_ + j] = run[i];
      }
    }
    scale(record, kKeys, kv_.key_size, format.refined);
    for (Index j = 0; j < kv_.key_size; ++j) {
      for (Index token = 0; token < kBlockSize; ++token) {
        put(key_codes, kBlockSize, j, token, nearest_code(x_[token * width_ + j]));
      }
    }
    for (Index i = 0; i < format.refined; ++i) {
      for (Index token = 0; token < kBlockSize; ++token) {
        const float exact = x_[token * width_ + record.refined_channels()[i]];
        const float finer = (exact - nearest_code(exact)) * format_.refinement + format_.middle;
        put(key_codes, kBlockSize, kv_.key_size + i, token, nearest_code(finer));
      }
    }

    const Index size = kv_.value_size;
    for (Index token = 0; token < kBlockSize; ++token) {
      const T* values = block_values<T>(kv_, block, kv_head) + token * size;
      for (Index j = 0; j < size; j += kLanes) store(x_ + token * width_ + j, load(values + j, size - j));
    }
    float shares[kBlockSize];
    if (format.spares_sinks) find_shares(size, shares);
    scale(record, kValues, size, 0);
    for (Index j = 0; format.spares_sinks && j < size; j += kLanes) move_centres(record, j, size - j, shares);
    std::uint8_t* value_codes = record.codes<std::uint8_t>(kValues);
    for (Index token = 0; token < kBlockSize; ++token) {
      for (Index j = 0; j < size; ++j) put(value_codes, size, token, j, nearest_code(x_[token * width_ + j]));
    }
  }

 private:
  static constexpr int kLeastRank = 8, kGreatestRank = 2039;

  // Adding 2^23 rounds to a whole number. NaN becomes 0.
  template <class Number>
  KVPASS_INLINE Number nearest_code(Number x) const {
    const Number low{}, high = low + 2 * format_.middle;
    x = x > low ? x : low;
    return ((x < high ? x : high) + 0x1p23f) - 0x1p23f;
  }

  KVPASS_INLINE void put(std::uint8_t* codes, Index columns, Index row, Index column, float code) const {
    const Index at = row * kv_.bits;
    const int bits = int(code) << at % 8;
    codes[at / 8 * columns + column] |= bits;
    if (bits >> 8) codes[(at / 8 + 1) * columns + column] |= bits >> 8;
  }

  template <class Body>
  KVPASS_INLINE void for_each_token(Index j, Body body) const {
    for (Index token = 0; token < kBlockSize; ++token) body(x_ + token * width_ + j);
  }

  // Writes the part's centres, steps and refined channels, and turns x_ into codes that are not yet rounded.
  void scale(const Record& record, int part, Index size, Index refined) const {
    int top = 0;
    for (Index j = 0; j < size; j += kLanes) {
      centre(j, record.centres(part) + j, size - j);
      for (int i = 0; i < kLanes; ++i) top = greater(top, ranks_[j / kLanes][i]);
    }
    const int base = greater(1, (top - 248) / 8);
    const Ints least = Ints{} + 8 * base;
    record.base(part) = base;
    for (Index j = 0; j < size; j += kLanes) {
      Ints& rank = ranks_[j / kLanes];
      rank = rank > least ? rank : least;
      store(harm_ + j, load(harm_ + j) * step_of(rank));
    }
    for (Index i = 0; i < refined; ++i) {
      Index worst = 0;
      for (Index j = 1; j < lesser(size, kRefinable); ++j) worst = harm_[j] > harm_[worst] ? j : worst;
      record.refined_channels()[i] = worst;
      harm_[worst] = -1;
    }
    for (Index j = 0; j < size; j += kLanes) {
      // A refined channel is never clipped.
      const Ints covering = ranks_[j / kLanes];
      const Ints rank = load(harm_ + j) < 0 ? covering : best_rank(j, covering, least);
      for (Index i = 0; i < lesser(kLanes, size - j); ++i) record.steps(part)[j + i] = rank[i] - 8 * base;
      for_each_token(j, [&](float* x) { store(x, load(x) / step_of(rank) + format_.middle); });
    }
  }

  // Centres a vector of channels, and finds the rank that covers each, and its magnitude.
  void centre(Index j, BF16* centres, Index available) const {
    Vec low = load(x_ + j), high = low, squares{};
    for_each_token(j, [&](float* x) {
      low = smaller(load(x), low);
      high = larger(load(x), high);
      squares += load(x) * load(x);
    });
    store(centres, low / 2 + high / 2, available);
    const Vec middle = load(centres, available);
    for_each_token(j, [&](float* x) { store(x, load(x) - middle); });

    const Vec covering = larger(high - middle, middle - low) / format_.middle;
    const Ints rank = ((Ints(Bits(covering) & 0x7fffffff) - 1) >> kRankShift) + 1;
    ranks_[j / kLanes] = rank < kLeastRank ? kLeastRank : rank > kGreatestRank ? kGreatestRank : rank;
    // Queries tend to be large in the channels in which keys are.
    for (int i = 0; i < kLanes; ++i) harm_[j + i] = __builtin_sqrtf(squares[i]);
  }

  // Each token's, in inverse proportion to the square of its values' summed magnitudes.
  void find_shares(Index size, float* shares) const {
    float least = __builtin_inff(), all = 0, total = 0;
    for (Index token = 0; token < kBlockSize; ++token) {
      float sum = 0;
      for (Index j = 0; j < size; ++j) sum += __builtin_fabsf(x_[token * width_ + j]);
      all += shares[token] = sum;
      least = sum < least ? sum : least;
    }
    const float mean = all / (kBlockSize * size) + __FLT_MIN__;
    for (Index token = 0; token < kBlockSize; ++token) {
      const float ratio = (least + mean) / (shares[token] + mean);
      total += shares[token] = ratio * ratio;
    }
    for (Index token = 0; token < kBlockSize; ++token) shares[token] /= total;
  }

  // By the tokens' mean error, weighted by their shares. The codes in x_ move along.
  void move_centres(const Record& record, Index j, Index available, const float* shares) const {
    BF16* centres = record.centres(kValues) + j;
    const Vec step = record.channels(kValues, j).step, before = load(centres, available);
    Vec missed{};
    for_each_token(j, [&](float* x) { missed += *shares++ * (load(x) - nearest_code(load(x))); });
    store(centres, before + missed * step, available);
    const Vec moved = (load(centres, available) - before) / step;
    for_each_token(j, [&](float* x) { store(x, load(x) - moved); });
  }

  Ints best_rank(Index j, Ints covering, Ints least) const {
    Ints best = covering;
    Vec least_error = splat(__builtin_inff());
    for (int finer = 0; finer <= format_.finer_steps; ++finer) {
      const Ints rank = covering - finer > least ? covering - finer : least;
      const Vec step = step_of(rank), inverse = 1 / step;
      Vec squares{};
      for_each_token(j, [&](float* x) {
        const Vec error =
            (nearest_code(load(x) * inverse + format_.middle) - format_.middle) * step - load(x);
        squares += error * error;
      });
      best = squares < least_error ? rank : best;
      least_error = smaller(squares, least_error);
    }
    return best;
  }

  const LayerKV& kv_;
  SealedFormat format_;
  Index width_;
  float* x_;     // [token][channel]
  Ints* ranks_;  // [channel]
  float* harm_;  // [channel]: what its rounding is likely to cost a score
};

inline Scratch scratch(const SealKV& op, const Step&, Index, int) {
  Carver own;
  Sealer(op.kv, own);
  return {0, own.used};
}

inline void run(const SealKV& op, const Step& step, Index, Worker& worker) {
  const LayerKV& kv = op.kv;
  const SealedFormat format(kv.bits, kv.key_size, kv.value_size);
  for_each_task(worker, Index(step.filling_tiles.size()) * kv.kv_heads, [&](Index task) {
    const QueryTile& tile = step.filling_tiles[task / kv.kv_heads];
    const Index index = tile.last_position / kBlockSize, kv_head = task % kv.kv_heads;
    const Record record(kv, format, step.sealed_table(kv, tile)[index], kv_head);
    with_type(kv.keys.dtype, [&](auto type) {
      Carver own{worker.own};
      Sealer(kv, own).seal<decltype(type)>(step.block_table(kv, tile)[index], kv_head, record);
    });
  });
}

}  // namespace kvpass::KVPASS_VARIANT
