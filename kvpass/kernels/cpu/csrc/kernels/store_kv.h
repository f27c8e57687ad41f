// Rotates a step's keys, and writes its keys and values into their blocks.
#pragma once

#include "../ops/attention.h"
#include "activations.h"

namespace kvpass::KVPASS_VARIANT {

// Writes one head of a token, rotated if there is a rotation.
inline void rotate(const Rotary& rotary, Index token, const float* x, float* out, Index size) {
  if (!rotary.cos.data) return convert_row(x, out, size);
  const float *cos = row(rotary.cos, token), *sin = row(rotary.sin, token);
  const Index *first = rotary.first.data(), *second = rotary.second.data();
  if (rotary.is_in_runs) {
    for (Index j = 0; j < size; j += kLanes) {
      store(out + j, load(x + first[j]) * load(cos + j) + load(x + second[j]) * load(sin + j));
    }
  } else {
    for (Index j = 0; j < size; ++j) out[j] = x[first[j]] * cos[j] + x[second[j]] * sin[j];
  }
}

template <class T>
KVPASS_INLINE T* block_keys(const LayerKV& kv, Index block, Index kv_head) {
  return row<T>(kv.keys, block) + kv_head * kv.key_size * kBlockSize;
}

template <class T>
KVPASS_INLINE T* block_values(const LayerKV& kv, Index block, Index kv_head) {
  return row<T>(kv.values, block) + kv_head * kBlockSize * kv.value_size;
}

inline Scratch scratch(const StoreKV& op, const Step&, Index, int) {
  return {0, op.kv.key_size * Index(sizeof(float))};
}

template <class T>
void store_token(const StoreKV& op, Index token, Index kv_head, Index block, Index slot, float* key) {
  const LayerKV& kv = op.kv;
  rotate(op.rotary, token, row(op.k, token) + kv_head * kv.key_size, key, kv.key_size);
  T* keys = block_keys<T>(kv, block, kv_head) + slot;
  for (Index j = 0; j < kv.key_size; j += kLanes) {
    T narrowed[kLanes];
    store(narrowed, load(key + j, kv.key_size - j));
    for (Index i = 0; i < lesser(kLanes, kv.key_size - j); ++i) keys[(j + i) * kBlockSize] = narrowed[i];
  }
  convert_row(row(op.v, token) + kv_head * kv.value_size,
              block_values<T>(kv, block, kv_head) + slot * kv.value_size, kv.value_size);
}

inline void run(const StoreKV& op, const Step& step, Index, Worker& worker) {
  // Neighbouring tasks take different heads, as neighbouring tokens' keys share cache lines. A thread takes a
  // run of them, so that threads write to different blocks and do not all wait for the same new page.
  for_each_row(worker, Index(step.tiles.size()) * op.kv.kv_heads, [&](Index task) {
    const QueryTile& tile = step.tiles[task / op.kv.kv_heads];
    with_type(op.kv.keys.dtype, [&](auto type) {
      for (Index token = tile.first_row; token < tile.first_row + tile.rows; ++token) {
        const Index slot = step.slots[token];
        store_token<decltype(type)>(op, token, task % op.kv.kv_heads,
                                    step.block_table(op.kv, tile)[slot / kBlockSize], slot % kBlockSize,
                                    reinterpret_cast<float*>(worker.own));
      }
    });
  });
}

}  // namespace kvpass::KVPASS_VARIANT
