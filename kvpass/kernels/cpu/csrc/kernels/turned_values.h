// In latent attention the values are keys too. A score sums down a column, so a block's values are
// transposed, once for all the queries that read it.
#pragma once

#include "sealed_record.h"
#include "store_kv.h"

namespace kvpass::KVPASS_VARIANT {

// One step of a transposition: exchanges a's lanes that have this bit with b's that lack it.
template <int Bit, int... Lane>
KVPASS_INLINE void exchange_lanes(Vec& a, Vec& b, std::integer_sequence<int, Lane...>) {
  const Vec low{(Lane & Bit ? b[Lane ^ Bit] : a[Lane])...}, high{(Lane & Bit ? b[Lane] : a[Lane ^ Bit])...};
  a = low, b = high;
}

template <int Bit = kLanes / 2>
KVPASS_INLINE void transpose_square(Vec (&rows)[kLanes]) {
  KVPASS_UNROLL for (int r = 0; r < kLanes; ++r) {
    if (!(r & Bit)) exchange_lanes<Bit>(rows[r], rows[r | Bit], std::make_integer_sequence<int, kLanes>{});
  }
  if constexpr (Bit > 1) transpose_square<Bit / 2>(rows);
}

// The last few blocks, each as [row][kBlockSize]. A row is a channel of floats, or two channels of bf16.
class TurnedValues {
 public:
  static constexpr Index kPlaces = 4;

  static Index room_for(const LayerKV& kv) { return kPlaces * block_room(kv); }

  // If one group of queries alone reads the blocks, they take turns in one place, which stays in the cache.
  TurnedValues(const LayerKV& kv, float* room, bool keeps_blocks)
      : kv_(kv), room_(room), places_(keeps_blocks ? kPlaces : 1) {}

  const float* as_pairs(Index block, const BF16* values) {
    return turned(block, kv_.value_size / 2,
                  [&](Index slot, Index j) { return load_as<Vec>(values + slot * kv_.value_size + 2 * j); });
  }

  template <class T>
  const float* as_floats(Index block, const T* values) {
    const Index size = kv_.value_size;
    return turned(block, size, [&](Index slot, Index j) { return load(values + slot * size + j, size - j); });
  }

  // `spread` has room for a byte for each value, and a vector more.
  const float* unsealed(Index block, const Record& record, std::uint8_t* spread) {
    const Index size = kv_.value_size;
    if (!holds(block)) spread_codes(record.codes<std::uint8_t>(kValues), kv_.bits, kBlockSize, size, spread);
    return turned(block, size, [&](Index slot, Index j) {
      const auto [step, zero] = record.channels(kValues, j);
      return madd(load_row(reinterpret_cast<const Byte*>(spread) + slot * size + j, 0), step, zero);
    });
  }

 private:
  static Index block_room(const LayerKV& kv) { return round_up(kv.value_size, kLanes) * kBlockSize; }

  bool holds(Index block) const { return held_[block % places_] == block + 1; }

  template <class Read>
  const float* turned(Index block, Index rows, Read read) {
    float* out = room_ + block % places_ * block_room(kv_);
    if (holds(block)) return out;
    held_[block % places_] = block + 1;
    for (Index slot = 0; slot < kBlockSize; slot += kLanes) {
      for (Index j = 0; j < rows; j += kLanes) {
        Vec square[kLanes];
        KVPASS_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = read(slot + i, j);
        transpose_square(square);
        KVPASS_UNROLL for (int i = 0; i < kLanes; ++i) store(out + (j + i) * kBlockSize + slot, square[i]);
      }
    }
    return out;
  }

  const LayerKV& kv_;
  float* room_;
  Index places_;
  Index held_[kPlaces] = {};  // one more than the block in each place
};

}  // namespace kvpass::KVPASS_VARIANT
