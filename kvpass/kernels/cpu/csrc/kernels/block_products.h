// Attention's two products for a few queries and one block, exact or sealed. A sealed block is never
// turned into floats: its steps go into the queries, or onto the weighted sum of its codes.
#pragma once

#include "outer_product.h"
#include "pair_product.h"
#include "sealed_record.h"
#include "store_kv.h"
#include "turned_values.h"

namespace kvpass::KVPASS_VARIANT {

constexpr Index kSpanBlocks = 4;
static_assert(kSpanBlocks == TurnedValues::kPlaces);

struct Range {
  Index begin, end;
};

// A matrix with a row for each query. Its rows are padded to whole vectors.
struct PerQuery {
  float* data;
  Index stride;

  float* operator[](Index query) const { return data + query * stride; }
  PerQuery from(Index query) const { return {(*this)[query], stride}; }
};

// One KV head of one sequence, as a query in the block `own` sees it.
class BlockProducts {
 public:
  static Index work_width(const LayerKV& kv, const SealedFormat& format) {
    return round_up(greater(greater(format.key_rows, kv.value_size), kBlockSize), kLanes);
  }

  const LayerKV& kv;
  const SealedFormat& format;
  const Index *exact_blocks, *sealed_blocks;
  Index kv_head, own;
  PerQuery work;
  std::uint8_t* spread;  // room for kBlockSize * work_width codes
  bool in_pairs;         // exact blocks are multiplied as bf16
  TurnedValues& turned;

  static bool can_pair(const Attend& op) {
    return kMultipliesPairs<RoundedDot> && op.round_inputs && op.kv.keys.dtype == DType::bf16 &&
           op.kv.key_size % RoundedDot::kStep == 0 && op.kv.value_size % RoundedDot::kStep == 0;
  }

  bool is_sealed(Index block) const { return kv.bits && block > 0 && block < own; }

  // Whether all its values are read. Not in pairs in the query's own block, where a draft would shift them.
  bool is_read_whole(Index block) const { return is_sealed(block) || (in_pairs && block < own); }

  // Where a block's keys or values begin. Only for fetching ahead.
  const void* address(Index block, int part) const {
    if (is_sealed(block)) return record(block).codes<Byte>(part);
    const Operand& pool = part == kKeys ? kv.keys : kv.values;
    const Index elements = exact_blocks[block] * pool.stride + kv_head * (pool.width / kv.kv_heads);
    return static_cast<const char*>(pool.data) + elements * (pool.dtype == DType::f32 ? 4 : 2);
  }

  // scores[query][slot] = query . key, for these slots, which are whole vectors, or for all if it is sealed.
  template <int Rows>
  void score(Count<Rows>, PerQuery queries, Index block, Range slots, PerQuery scores,
             const void* next) const {
    if (is_sealed(block)) {
      return with_code(kv.bits,
                       [&](auto code) { score_sealed<decltype(code), Rows>(queries, block, scores, next); });
    }
    if (in_pairs) {
      const Index begin = slots.begin / RoundedDot::kStep * RoundedDot::kStep;
      const BF16* keys = block_keys<BF16>(kv, exact_blocks[block], kv_head) + begin;
      return pair_product<Rows>(queries, keys, kBlockSize, {scores.data + begin, scores.stride}, kv.key_size,
                                round_up(slots.end, RoundedDot::kStep) - begin, false, next);
    }
    with_type(kv.keys.dtype, [&](auto type) {
      using T = decltype(type);
      const T* keys = block_keys<T>(kv, exact_blocks[block], kv_head) + slots.begin;
      OuterProduct<T>{queries.data,  queries.stride, keys,  kBlockSize, scores.data + slots.begin,
                      scores.stride, kv.key_size,    false, next}
          .template run<Rows>(slots.end - slots.begin);
    });
  }

  // scores[query][slot] += query . value, for all slots.
  template <int Rows>
  void score_values(Count<Rows>, PerQuery queries, Index block, PerQuery scores) const {
    if (in_pairs && !is_sealed(block)) return score_pairs<Rows>(queries, turned_pairs(block), scores);
    const float* values = turned_floats(block);
    OuterProduct<float>{queries.data,  queries.stride, values, kBlockSize, scores.data,
                        scores.stride, kv.value_size,  true,   values}
        .template run<Rows>(kBlockSize);
  }

  // sums[query] += weights[query][slot] * value, over these slots, or over all if it is read whole.
  // The weights are spoilt.
  template <int Rows>
  void add_values(Count<Rows>, PerQuery weights, Index block, Range slots, PerQuery sums,
                  const void* next) const {
    if (is_sealed(block)) {
      return with_code(kv.bits,
                       [&](auto code) { add_sealed<decltype(code), Rows>(weights, block, sums, next); });
    }
    if (is_read_whole(block)) {
      const BF16* values = block_values<BF16>(kv, exact_blocks[block], kv_head);
      return pair_product<Rows>(weights, values, kv.value_size, sums, kBlockSize, kv.value_size, true, next);
    }
    with_type(kv.keys.dtype,
              [&](auto type) { add_slots<decltype(type), Rows>(weights, block, slots, sums, next); });
  }

 protected:
  template <class T, int Rows>
  void add_slots(PerQuery weights, Index block, Range slots, PerQuery sums, const void* next) const {
    const T* values = block_values<T>(kv, exact_blocks[block], kv_head) + slots.begin * kv.value_size;
    OuterProduct<T>{weights.data + slots.begin, weights.stride, values, kv.value_size, sums.data, sums.stride,
                    slots.end - slots.begin,    true,           next}
        .template run<Rows>(kv.value_size);
  }

  template <int Rows, class Dot = RoundedDot>
  void pair_product(PerQuery a, const BF16* b, Index b_stride, PerQuery out, Index depth, Index columns,
                    bool add_to_out, const void* next) const {
    if constexpr (kMultipliesPairs<Dot>) {
      auto* rounded = reinterpret_cast<typename Dot::Register*>(work.data);
      PairProduct<Dot>{a.data, a.stride, b, b_stride, out.data, out.stride, depth, add_to_out, next, rounded}
          .template run<Rows>(columns);
    }
  }

  const float* turned_pairs(Index block) const {
    return turned.as_pairs(block, block_values<BF16>(kv, exact_blocks[block], kv_head));
  }

  const float* turned_floats(Index block) const {
    if (is_sealed(block)) return turned.unsealed(block, record(block), spread);
    const float* values = nullptr;
    with_type(kv.keys.dtype, [&](auto type) {
      values = turned.as_floats(block, block_values<decltype(type)>(kv, exact_blocks[block], kv_head));
    });
    return values;
  }

  template <int Rows, class Dot = RoundedDot>
  void score_pairs(PerQuery queries, const float* pairs, PerQuery scores) const {
    if constexpr (kMultipliesPairs<Dot>) {
      auto* rounded = reinterpret_cast<typename Dot::Register*>(work.data);
      PairProduct<Dot>{queries.data,  queries.stride, nullptr, 0,       scores.data,
                       scores.stride, kv.value_size,  true,    nullptr, rounded}
          .template add_paired<Rows, kBlockSize / kLanes>(pairs);
    }
  }

  Record record(Index block) const { return {kv, format, sealed_blocks[block], kv_head}; }

  template <class Code>
  const Code* codes_of(const Record& sealed, int part, Index rows, Index columns) const {
    if (kv.bits >= 4) return sealed.codes<Code>(part);
    spread_codes(sealed.codes<std::uint8_t>(part), kv.bits, rows, columns, spread);
    return reinterpret_cast<const Code*>(spread);
  }

  static KVPASS_INLINE Vec first_lanes(Vec x, Index count) {
    return count >= kLanes ? x : lane_numbers() < float(count) ? x : Vec{};
  }

  // Makes up for what load_row() leaves in the first of two rows: each second factor loses 16 of the first.
  template <class Code>
  static KVPASS_INLINE void pair_up(float* factors, Index count) {
    using Pairs = std::uint64_t __attribute__((vector_size(sizeof(Vec))));
    for (Index j = 0; kRowsIn<Code> == 2 && j < count; j += kLanes) {
      const Vec x = load(factors + j);
      store(factors + j, madd(Vec(Pairs(x) << 32), splat(-16), x));
    }
  }

  template <class Code, int Rows>
  void score_sealed(PerQuery queries, Index block, PerQuery scores, const void* next) const {
    const Record keys = record(block);
    const Index size = kv.key_size;
    // The centres and steps of the block that comes next lie before its codes.
    for (Index back = 0; back < format.codes[kKeys] + kCacheLine; back += kCacheLine) prefetch(next, -back);

    Vec at_zero[Rows] = {};
    for (Index j = 0; j < size; j += kLanes) {
      const auto [step, zero] = keys.channels(kKeys, j);
      KVPASS_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec query = load(queries[r] + j, size - j);
        store(work[r] + j, first_lanes(query * step, size - j));
        at_zero[r] = madd(query, first_lanes(zero, size - j), at_zero[r]);
      }
    }
    for (int r = 0; r < Rows; ++r) {
      float refined = 0;
      for (Index i = 0; i < format.refined; ++i) {
        // The record may have come from a file.
        refined += work[r][size + i] =
            work[r][lesser(keys.refined_channels()[i], size - 1)] / format.refinement;
      }
      if (size + format.refined < format.key_rows) work[r][format.key_rows - 1] = 0;
      const Vec start = splat(sum_lanes(at_zero[r]) - refined * format.middle);
      for (Index slot = 0; slot < kBlockSize; slot += kLanes) store(scores[r] + slot, start);
    }
    for (int r = 0; r < Rows; ++r) pair_up<Code>(work[r], format.key_rows);
    OuterProduct<Code>{work.data,       work.stride, codes_of<Code>(keys, kKeys, format.key_rows, kBlockSize),
                       kBlockSize,      scores.data, scores.stride,
                       format.key_rows, true,        next}
        .template run<Rows>(kBlockSize);
  }

  template <class Code, int Rows>
  void add_sealed(PerQuery weights, Index block, PerQuery sums, const void* next) const {
    const Record values = record(block);
    const Index size = kv.value_size;
    Vec totals[Rows];
    KVPASS_UNROLL for (int r = 0; r < Rows; ++r) {
      Vec total{};
      for (Index slot = 0; slot < kBlockSize; slot += kLanes) total += load(weights[r] + slot);
      totals[r] = splat(sum_lanes(total));
      pair_up<Code>(weights[r], kBlockSize);
    }
    OuterProduct<Code>{weights.data, weights.stride, codes_of<Code>(values, kValues, kBlockSize, size),
                       size,         work.data,      work.stride,
                       kBlockSize,   false,          next}
        .template run<Rows>(size);

    for (Index j = 0; j < size; j += kLanes) {
      const auto [step, zero] = values.channels(kValues, j);
      KVPASS_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec part = madd(load(work[r] + j), step, totals[r] * zero);
        store(sums[r] + j, load(sums[r] + j) + first_lanes(part, size - j));
      }
    }
  }
};

// Calls body(first, rows) for as many queries at a time as the vector registers hold.
template <class Body>
KVPASS_INLINE void for_each_few(Index queries, Body body) {
  for (Index first = 0; first < queries; first += kOuterRows) {
    with_count<kOuterRows>(queries - first, [&](auto rows) { body(first, rows); });
  }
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
    for_each_few(queries, [&](Index first, auto rows) { body(blocks, first, rows); });
  }
};

}  // namespace kvpass::KVPASS_VARIANT
