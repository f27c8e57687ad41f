// In latent attention the values are keys too. A score sums down a column, so a block's values are
// transposed, once for all the queries that read it.
#pragma once

#include "head_view.h"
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

KVPASS_INLINE void store_transposed(Vec (&square)[kLanes], float* out) {
  transpose_square(square);
  KVPASS_UNROLL for (int i = 0; i < kLanes; ++i) store(out + i * kBlockSize, square[i]);
}

// A square of 16 is slow to compile, so all types of value share this one.
[[gnu::noinline]] inline void store_copy_transposed(const Vec* rows, float* out) {
  Vec square[kLanes];
  KVPASS_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = rows[i];
  store_transposed(square, out);
}

// The last few blocks, each as [row][kBlockSize]. A row is a channel of floats, or two channels of bf16.
class TurnedValues {
 public:
  TurnedValues(const LayerKV& kv, TurnedBlocks& blocks) : kv_(kv), blocks_(blocks) {}

  const float* as_pairs(Index block, const BF16* values) const {
    const Index size = kv_.value_size;
    return turned(block, size / 2, [=](Index j) {
      return [=](Index slot) { return load_as<Vec>(values + slot * size + 2 * j); };
    });
  }

  template <class T>
  const float* as_floats(Index block, const T* values) const {
    const Index size = kv_.value_size;
    return turned(block, size, [=](Index j) {
      return [=](Index slot) { return load(values + slot * size + j, size - j); };
    });
  }

  // `spread` has room for a byte for each value, and a vector more.
  const float* unsealed(Index block, const Record& record, std::uint8_t* spread) const {
    const Index size = kv_.value_size;
    if (!holds(block)) spread_codes(record.codes<std::uint8_t>(kValues), kv_.bits, kBlockSize, size, spread);
    return turned(block, size, [&](Index j) {
      const Record::Channels channels = record.channels(kValues, j);
      const Byte* codes = reinterpret_cast<const Byte*>(spread) + j;
      return [=](Index slot) { return madd(load_row(codes + slot * size, 0), channels.step, channels.zero); };
    });
  }

 private:
  bool holds(Index block) const { return blocks_.held[block % blocks_.places] == block + 1; }

  // reader(j)(slot) yields a slot's vector of rows from j on.
  template <class Reader>
  const float* turned(Index block, Index rows, Reader reader) const {
    float* out = blocks_.room + block % blocks_.places * blocks_.floats;
    if (holds(block)) return out;
    blocks_.held[block % blocks_.places] = block + 1;
    for (Index slot = 0; slot < kBlockSize; slot += kLanes) {
      for (Index j = 0; j < rows; j += kLanes) {
        const auto read = reader(j);
        Vec square[kLanes];
        if constexpr (kLanes > 8) {
          for (int i = 0; i < kLanes; ++i) square[i] = read(slot + i);
          store_copy_transposed(square, out + j * kBlockSize + slot);
        } else {
          KVPASS_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = read(slot + i);
          store_transposed(square, out + j * kBlockSize + slot);
        }
      }
    }
    return out;
  }

  const LayerKV& kv_;
  TurnedBlocks& blocks_;
};

}  // namespace kvpass::KVPASS_VARIANT
