// Attention's two products in floats, for a few queries and one block, exact or sealed. A sealed block is
// never turned into floats: its steps go into the queries, or onto the weighted sum of its codes.
#pragma once

#include "block_products.h"
#include "turned_values.h"

namespace kvpass::KVPASS_VARIANT::in_floats {
namespace {

template <class T>
[[gnu::noinline]] void multiply(const OuterProduct<T>& product, Index rows, Index columns) {
  with_count<kOuterRows>(rows,
                         [&](auto n) __attribute__((always_inline)) { product.template run<n>(columns); });
}

// Of a block's values, whose rows may end within a vector. Those ends are copied, and padded with zeros.
template <class T>
[[gnu::noinline]] void multiply_ends(OuterProduct<T> product, Index rows, Index first, Index count) {
  T padded[kBlockSize][kLanes] = {};
  for (Index i = 0; i < product.depth / kRowsIn<T>; ++i) {
    for (Index j = 0; j < count; ++j) padded[i][j] = product.b[i * product.b_stride + first + j];
  }
  product.b = padded[0], product.b_stride = kLanes, product.out += first;
  multiply(product, rows, kLanes);
}

template <class T>
KVPASS_INLINE void multiply_any(const OuterProduct<T>& product, Index rows, Index columns) {
  const Index whole = columns / kLanes * kLanes;
  multiply(product, rows, whole);
  if (whole < columns) multiply_ends(product, rows, whole, columns - whole);
}

// out (+)= a . the codes of a record's keys or values, which have `depth` rows.
KVPASS_INLINE void multiply_codes(const HeadView& head, const Record& sealed, int part, Index rows,
                                  PerQuery a, PerQuery out, Index depth, Index columns, bool add_to_out,
                                  const void* next) {
  const std::uint8_t* codes = sealed.codes<std::uint8_t>(part);
  if (head.kv.bits < 4) spread_codes(codes, head.kv.bits, depth, columns, head.spread), codes = head.spread;
  with_code(head.kv.bits, [&](auto code) {
    using Code = decltype(code);
    multiply_any<Code>({a.data, a.stride, reinterpret_cast<const Code*>(codes), columns, out.data, out.stride,
                        depth, add_to_out, next},
                       rows, columns);
  });
}

KVPASS_INLINE Vec first_lanes(Vec x, Index count) {
  return count >= kLanes ? x : lane_numbers() < float(count) ? x : Vec{};
}

// Makes up for what load_row() leaves in the first of two rows of Nibbles: each second factor loses 16 of the
// first.
KVPASS_INLINE void pair_up(float* factors, Index count) {
  using Pairs = std::uint64_t __attribute__((vector_size(sizeof(Vec))));
  for (Index j = 0; j < count; j += kLanes) {
    const Vec x = load(factors + j);
    store(factors + j, madd(Vec(Pairs(x) << 32), splat(-16), x));
  }
}

[[gnu::noinline]] void score_sealed(const HeadView& head, Index rows, PerQuery queries, Index block,
                                    PerQuery scores, const void* next) {
  const Record keys = record_of(head, block);
  const SealedFormat& format = head.format;
  const PerQuery work = head.work;
  const Index size = head.kv.key_size;
  // The centres and steps of the block that comes next lie before its codes.
  for (Index back = 0; back < format.codes[kKeys] + kCacheLine; back += kCacheLine) prefetch(next, -back);

  float at_zero[kOuterRows];
  with_count<kOuterRows>(rows, [&](auto n) {
    constexpr int kRows = n;
    Vec sums[kRows] = {};
    for (Index j = 0; j < size; j += kLanes) {
      const auto [step, zero] = keys.channels(kKeys, j);
      KVPASS_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec query = load(queries[r] + j, size - j);
        store(work[r] + j, first_lanes(query * step, size - j));
        sums[r] = madd(query, first_lanes(zero, size - j), sums[r]);
      }
    }
    KVPASS_UNROLL for (int r = 0; r < kRows; ++r) at_zero[r] = sum_lanes(sums[r]);
  });
  for (int r = 0; r < rows; ++r) {
    float refined = 0;
    for (Index i = 0; i < format.refined; ++i) {
      // The record may have come from a file.
      refined += work[r][size + i] =
          work[r][lesser(keys.refined_channels()[i], size - 1)] / format.refinement;
    }
    if (size + format.refined < format.key_rows) work[r][format.key_rows - 1] = 0;
    const Vec start = splat(at_zero[r] - refined * format.middle);
    for (Index slot = 0; slot < kBlockSize; slot += kLanes) store(scores[r] + slot, start);
  }
  for (int r = 0; head.kv.bits == 4 && r < rows; ++r) pair_up(work[r], format.key_rows);
  multiply_codes(head, keys, kKeys, rows, work, scores, format.key_rows, kBlockSize, true, next);
}

[[gnu::noinline]] void add_sealed(const HeadView& head, Index rows, PerQuery weights, Index block,
                                  PerQuery sums, const void* next) {
  const Record values = record_of(head, block);
  const PerQuery work = head.work;
  const Index size = head.kv.value_size;
  Vec totals[kOuterRows];
  for (int r = 0; r < rows; ++r) {
    Vec total{};
    KVPASS_UNROLL for (Index slot = 0; slot < kBlockSize; slot += kLanes) total += load(weights[r] + slot);
    totals[r] = splat(sum_lanes(total));
    if (head.kv.bits == 4) pair_up(weights[r], kBlockSize);
  }
  multiply_codes(head, values, kValues, rows, weights, work, kBlockSize, size, false, next);

  for (Index j = 0; j < size; j += kLanes) {
    const auto [step, zero] = values.channels(kValues, j);
    for (int r = 0; r < rows; ++r) {
      const Vec part = madd(load(work[r] + j), step, totals[r] * zero);
      store(sums[r] + j, load(sums[r] + j) + first_lanes(part, size - j));
    }
  }
}

template <class T>
const T* exact_values(const HeadView& head, Index block) {
  return block_values<T>(head.kv, head.exact_blocks[block], head.kv_head);
}

}  // namespace

void score(const HeadView& head, Index rows, PerQuery queries, Index block, Range slots, PerQuery scores,
           const void* next) {
  if (head.is_sealed(block)) return score_sealed(head, rows, queries, block, scores, next);
  with_type(head.kv.keys.dtype, [&](auto type) {
    using T = decltype(type);
    const T* keys = block_keys<T>(head.kv, head.exact_blocks[block], head.kv_head) + slots.begin;
    multiply<T>({queries.data, queries.stride, keys, kBlockSize, scores.data + slots.begin, scores.stride,
                 head.kv.key_size, false, next},
                rows, slots.end - slots.begin);
  });
}

void score_values(const HeadView& head, Index rows, PerQuery queries, Index block, PerQuery scores) {
  const TurnedValues turned(head.kv, head.turned);
  const float* values = nullptr;
  if (head.is_sealed(block)) {
    values = turned.unsealed(block, record_of(head, block), head.spread);
  } else {
    with_type(head.kv.keys.dtype, [&](auto type) {
      values = turned.as_floats(block, exact_values<decltype(type)>(head, block));
    });
  }
  multiply<float>({queries.data, queries.stride, values, kBlockSize, scores.data, scores.stride,
                   head.kv.value_size, true, values},
                  rows, kBlockSize);
}

void add_values(const HeadView& head, Index rows, PerQuery weights, Index block, Range slots, PerQuery sums,
                const void* next) {
  if (head.is_sealed(block)) return add_sealed(head, rows, weights, block, sums, next);
  const Index size = head.kv.value_size;
  with_type(head.kv.keys.dtype, [&](auto type) {
    using T = decltype(type);
    multiply_any<T>(
        {weights.data + slots.begin, weights.stride, exact_values<T>(head, block) + slots.begin * size, size,
         sums.data, sums.stride, slots.end - slots.begin, true, next},
        rows, size);
  });
}

const float* turned_pairs(const HeadView& head, Index block) {
  return TurnedValues(head.kv, head.turned).as_pairs(block, exact_values<BF16>(head, block));
}

}  // namespace kvpass::KVPASS_VARIANT::in_floats
