// Attention's two products for a few queries and one block, in bf16 pairs where it may and else in floats.
#pragma once

#include "head_view.h"
#include "outer_product.h"
#include "pair_product.h"
#include "sealed_record.h"
#include "store_kv.h"

namespace kvpass::KVPASS_VARIANT {

KVPASS_INLINE Record record_of(const HeadView& head, Index block) {
  return {head.kv, head.format, head.sealed_blocks[block], head.kv_head};
}

class BlockProducts : public HeadView {
 public:
  static Index work_width(const LayerKV& kv, const SealedFormat& format) {
    return round_up(greater(greater(format.key_rows, kv.value_size), kBlockSize), kLanes);
  }

  static Index turned_floats(const LayerKV& kv) { return round_up(kv.value_size, kLanes) * kBlockSize; }

  static bool can_pair(const Attend& op) {
    return kMultipliesPairs<RoundedDot> && op.round_inputs && op.kv.keys.dtype == DType::bf16 &&
           op.kv.key_size % RoundedDot::kStep == 0 && op.kv.value_size % RoundedDot::kStep == 0;
  }

  // Whether all its values are read. Not in pairs in the query's own block, where a draft would shift them.
  bool is_read_whole(Index block) const { return is_sealed(block) || (in_pairs && block < own); }

  // Where a block's keys or values begin. Only for fetching ahead.
  const void* address(Index block, int part) const {
    if (is_sealed(block)) return record_of(*this, block).codes<Byte>(part);
    const Operand& pool = part == kKeys ? kv.keys : kv.values;
    const Index elements = exact_blocks[block] * pool.stride + kv_head * (pool.width / kv.kv_heads);
    return static_cast<const char*>(pool.data) + elements * (pool.dtype == DType::f32 ? 4 : 2);
  }

  // scores[query][slot] = query . key, for these slots, which are whole vectors, or for all if it is sealed.
  void score(Index rows, PerQuery queries, Index block, Range slots, PerQuery scores,
             const void* next) const {
    if (!is_paired(block)) return in_floats::score(*this, rows, queries, block, slots, scores, next);
    const Index begin = slots.begin / RoundedDot::kStep * RoundedDot::kStep;
    const BF16* keys = block_keys<BF16>(kv, exact_blocks[block], kv_head) + begin;
    pair_product(rows, queries, keys, kBlockSize, {scores.data + begin, scores.stride}, kv.key_size,
                 round_up(slots.end, RoundedDot::kStep) - begin, false, next);
  }

  // scores[query][slot] += query . value, for all slots.
  void score_values(Index rows, PerQuery queries, Index block, PerQuery scores) const {
    if (!is_paired(block)) return in_floats::score_values(*this, rows, queries, block, scores);
    score_pairs(rows, queries, in_floats::turned_pairs(*this, block), scores);
  }

  // sums[query] += weights[query][slot] * value, over these slots, or over all if it is read whole.
  // The weights are spoilt.
  void add_values(Index rows, PerQuery weights, Index block, Range slots, PerQuery sums,
                  const void* next) const {
    if (!is_paired(block) || !is_read_whole(block)) {
      return in_floats::add_values(*this, rows, weights, block, slots, sums, next);
    }
    const BF16* values = block_values<BF16>(kv, exact_blocks[block], kv_head);
    pair_product(rows, weights, values, kv.value_size, sums, kBlockSize, kv.value_size, true, next);
  }

 private:
  bool is_paired(Index block) const { return kMultipliesPairs<RoundedDot> && in_pairs && !is_sealed(block); }

  template <class Dot = RoundedDot>
  void pair_product(Index rows, PerQuery a, const BF16* b, Index b_stride, PerQuery out, Index depth,
                    Index columns, bool add_to_out, const void* next) const {
    if constexpr (kMultipliesPairs<Dot>) {
      auto* rounded = reinterpret_cast<typename Dot::Register*>(work.data);
      const PairProduct<Dot> product{a.data,     a.stride, b,          b_stride, out.data,
                                     out.stride, depth,    add_to_out, next,     rounded};
      with_count<kOuterRows>(rows, [&](auto n) { product.template run<n>(columns); });
    }
  }

  template <class Dot = RoundedDot>
  void score_pairs(Index rows, PerQuery queries, const float* pairs, PerQuery scores) const {
    if constexpr (kMultipliesPairs<Dot>) {
      auto* rounded = reinterpret_cast<typename Dot::Register*>(work.data);
      const PairProduct<Dot> product{queries.data,  queries.stride, nullptr, 0,       scores.data,
                                     scores.stride, kv.value_size,  true,    nullptr, rounded};
      with_count<kOuterRows>(rows,
                             [&](auto n) { product.template add_paired<n, kBlockSize / kLanes>(pairs); });
    }
  }
};

// Calls body(first, rows) for as many queries at a time as the vector registers hold.
template <class Body>
KVPASS_INLINE void for_each_few(Index queries, Body body) {
  for (Index first = 0; first < queries; first += kOuterRows)
    body(first, lesser(kOuterRows, queries - first));
}

// How attention takes its queries, and what multiplies them. TileAttention has the same members.
struct VectorAttention {
  static constexpr Index kRows = kOuterRows;
  const Index padded_queries;  // the rows that products may write to

  VectorAttention(const Attend&, Index most_queries, Carver&) : padded_queries(most_queries) {}

  void start() const {}

  // Calls body(products, first, rows) for up to kRows queries at a time.
  template <class Body>
  void for_each_group(const BlockProducts& blocks, Index queries, Body body) const {
    for_each_few(queries, [&](Index first, Index rows) { body(blocks, first, rows); });
  }
};

}  // namespace kvpass::KVPASS_VARIANT
