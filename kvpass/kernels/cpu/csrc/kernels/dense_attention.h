// One token's attention on a cache that lies as the caller keeps it, and that cache's update.
#pragma once

#include "../ops/attention.h"
#include "activations.h"

namespace kvpass::KVPASS_VARIANT {

// The rows that each head of each token has.
KVPASS_INLINE Index length_of(const Operand& cache, Index rows, Index heads) {
  return cache.rows / (rows * heads);
}

inline void run(const WriteRow& op, const Step&, Index rows, Worker& worker) {
  const Index size = op.cache.width, heads = op.x.width / size, length = length_of(op.cache, rows, heads);
  const Index place = op.place.data ? place_within(*row(op.place, 0), length) : length - 1;
  with_type(op.cache.dtype, [&](auto type) {
    using T = decltype(type);
    for_each_row(worker, rows * heads, [&](Index i) {
      if (op.past.data) {
        __builtin_memcpy(row<T>(op.cache, i * length), row<T>(op.past, i * place), place * size * sizeof(T));
      }
      if (place == length) return;
      convert_row(row(op.x, i / heads) + i % heads * size, row<T>(op.cache, i * length + place), size);
    });
  });
}

inline Scratch scratch(const DenseAttend& op, const Step&, Index rows, int) {
  Carver own;
  own.take<float>(round_up(length_of(op.k, rows, op.kv_heads), kLanes));
  return {0, own.used};
}

template <class T>
void attend_densely(const DenseAttend& op, Index token, Index head, Index length, float* scores) {
  constexpr float kMasked = -__builtin_inff();
  const Index key_size = op.k.width, value_size = op.v.width, group = op.q.width / key_size / op.kv_heads;
  const Index first = (token * op.kv_heads + head / group) * length;
  const float* q = row(op.q, token) + head * key_size;
  const float* bias = op.bias.data ? row(op.bias, op.bias.rows == length ? 0 : token * length) : nullptr;
  float* out = row(op.out, token) + head * value_size;

  // A static cache is mostly empty.
  while (bias && length > 0 && bias[length - 1] == kMasked) --length;
  float highest = -__FLT_MAX__;
  for (Index i = 0; i < length; ++i) {
    const T* key = row<T>(op.k, first + i);
    Vec sum{};
    for (Index j = 0; j < key_size; j += kLanes) {
      sum = madd(load(key + j, key_size - j), load(q + j, key_size - j), sum);
    }
    scores[i] = sum_lanes(sum) * op.scale + (bias ? bias[i] : 0);
    highest = scores[i] > highest ? scores[i] : highest;
  }
  for (Index i = length; i % kLanes; ++i) scores[i] = kMasked;
  Vec weights{};
  for (Index i = 0; i < length; i += kLanes) {
    const Vec score = load(scores + i), weight = score == kMasked ? Vec{} : exp(score - highest);
    store(scores + i, weight);
    weights += weight;
  }
  const float total = sum_lanes(weights), inverse = total == 0 ? 0 : 1 / total;

  constexpr Index kRun = 64;  // positions whose values stay in the L1 cache
  for (Index j = 0; j < value_size; ++j) out[j] = 0;
  for (Index begin = 0; begin < length; begin += kRun) {
    for (Index j = 0, end = lesser(length, begin + kRun); j < value_size; j += kLanes) {
      Vec sum{};
      for (Index i = begin; i < end; ++i) {
        sum = madd(load(row<T>(op.v, first + i) + j, value_size - j), splat(scores[i]), sum);
      }
      store(out + j, madd(sum, splat(inverse), load(out + j, value_size - j)), value_size - j);
    }
  }
}

inline void run(const DenseAttend& op, const Step&, Index rows, Worker& worker) {
  const Index heads = op.q.width / op.k.width, length = length_of(op.k, rows, op.kv_heads);
  float* scores = Carver{worker.own}.take<float>(length);
  with_type(op.k.dtype, [&](auto type) {
    for_each_row(worker, rows * heads,
                 [&](Index i) { attend_densely<decltype(type)>(op, i / heads, i % heads, length, scores); });
  });
}

}  // namespace kvpass::KVPASS_VARIANT
