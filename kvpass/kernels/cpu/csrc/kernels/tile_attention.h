// Attention's two products on AMX's tiles, for up to 16 queries and one exact block of bf16 values.
//
// The queries or their weights are the left factor. Keys and values have a row for each term of a sum, so two
// rows at a time are interleaved into the right one. A result depends on its own query and column alone, and
// the slots past a block's last position reach only scores that are masked.
#pragma once

#include "block_products.h"
#include "tile_loops.h"

namespace kvpass::KVPASS_VARIANT {

// One KV head's products in one span.
class TileBlockProducts : public BlockProducts {
 public:
  struct Room {
    RoundedDot::Register *queries, *value_queries, *weights;  // [step][query]
    float* pairs[2];  // of keys and of values: [block][pair of rows][column]
  };

  // If several groups of queries will read the blocks, each is interleaved only once.
  TileBlockProducts(const BlockProducts& blocks, const Room& room, bool keeps_blocks)
      : BlockProducts(blocks), room_(room), places_(keeps_blocks ? kSpanBlocks : 1) {}

  void score(Index rows, PerQuery queries, Index block, Range slots, PerQuery scores, const void* next) {
    if (is_sealed(block)) {
      return for_each_few(rows, [&](Index first, Index few) {
        in_floats::score(*this, few, queries.from(first), block, slots, scores.from(first), next);
      });
    }
    if (rounded_queries_ != queries.data) round_rows(queries, rows, kv.key_size, room_.queries);
    rounded_queries_ = queries.data;
    const BF16* keys = block_keys<BF16>(kv, exact_blocks[block], kv_head);
    multiply(room_.queries, paired(kKeys, block, keys, kv.key_size, kBlockSize, next), kv.key_size,
             kBlockSize, slots, scores, false);
  }

  void score_values(Index rows, PerQuery queries, Index block, PerQuery scores) {
    if (is_sealed(block)) {
      return for_each_few(rows, [&](Index first, Index few) {
        in_floats::score_values(*this, few, queries.from(first), block, scores.from(first));
      });
    }
    if (rounded_value_queries_ != queries.data) round_rows(queries, rows, kv.value_size, room_.value_queries);
    rounded_value_queries_ = queries.data;
    multiply(room_.value_queries, in_floats::turned_pairs(*this, block), kv.value_size, kBlockSize,
             {0, kBlockSize}, scores, true);
  }

  void add_values(Index rows, PerQuery weights, Index block, Range slots, PerQuery sums, const void* next) {
    if (is_sealed(block) || !is_read_whole(block)) {
      return for_each_few(rows, [&](Index first, Index few) {
        in_floats::add_values(*this, few, weights.from(first), block, slots, sums.from(first), next);
      });
    }
    round_rows(weights, rows, kBlockSize, room_.weights);
    const BF16* values = block_values<BF16>(kv, exact_blocks[block], kv_head);
    multiply(room_.weights, paired(kValues, block, values, kBlockSize, kv.value_size, next), kBlockSize,
             kv.value_size, {0, kv.value_size}, sums, true);
  }

 private:
  // A tile's other rows keep what they had, which reaches only rows of results that nothing reads.
  static void round_rows(PerQuery from, Index rows, Index depth, RoundedDot::Register* to) {
    for (Index k = 0; k < depth; k += kTileDepth, to += kSide) {
      for (Index r = 0; r < rows; ++r) to[r] = RoundedDot::read(from[r] + k);
    }
  }

  const float* paired(int part, Index block, const BF16* from, Index depth, Index columns, const void* next) {
    const Index place = block % places_;
    float* pairs = room_.pairs[part] + place * depth / 2 * columns;
    if (held_[part][place] == block + 1) return pairs;
    held_[part][place] = block + 1;
    for (Index i = 0, at = 0; i < depth; i += 2) {
      for (Index column = 0; column < columns; column += 2 * kLanes, at += 2 * kLanes) {
        prefetch(next, 4 * at), prefetch(next, 4 * at + kCacheLine);
        const BF16* upper = from + i * columns + column;
        RoundedDot::Register mixed[2];
        RoundedDot::interleave(RoundedDot::read(upper), RoundedDot::read(upper + columns), mixed);
        store(pairs + at, RoundedDot::in_order(Vec(mixed[0]), Vec(mixed[1]), 0));
        store(pairs + at + kLanes, RoundedDot::in_order(Vec(mixed[0]), Vec(mixed[1]), 1));
      }
    }
    return pairs;
  }

  // out[query][c] (+)= left[query] . column c of `right`, for the `wanted` of its columns: whole tiles.
  static void multiply(const RoundedDot::Register* left, const float* right, Index depth, Index columns,
                       Range wanted, PerQuery out, bool add_to_out) {
    for (Index c = wanted.begin; c < wanted.end; c += 4 * kSide) {
      with_count<4>((wanted.end - c) / kSide, [&](auto n) {
        constexpr int kTiles = n;
        unrolled<kTiles>([&](auto t) {
          add_to_out ? tiles::load<kSums + t>(out.data + c + t * kSide, 4 * out.stride)
                     : tiles::zero<kSums + t>();
        });
        in_turns(depth / kTileDepth, [&](Index step, auto turn) {
          multiply_across<kTiles, turn>(left + step * kSide, tiles::kRowBytes,
                                        right + step * kSide * columns + c, 4 * columns, tiles::kRowBytes);
        });
        unrolled<kTiles>([&](auto t) { tiles::store<kSums + t>(out.data + c + t * kSide, 4 * out.stride); });
      });
    }
  }

  const Room& room_;
  const Index places_;
  Index held_[2][kSpanBlocks] = {};  // one more than the block in each place
  const float *rounded_queries_ = nullptr, *rounded_value_queries_ = nullptr;
};

class TileAttention {
  const Index height_;
  TileBlockProducts::Room room_;

 public:
  static constexpr Index kRows = kSide;
  const Index padded_queries;

  TileAttention(const Attend& op, Index most_queries, Carver& own)
      : height_(lesser(most_queries, kRows)), padded_queries(round_up(most_queries, height_)) {
    const LayerKV& kv = op.kv;
    room_.value_queries =
        own.take<RoundedDot::Register>((op.value_q.var >= 0) * kv.value_size / kTileDepth * kRows);
    room_.queries = own.take<RoundedDot::Register>(kv.key_size / kTileDepth * kRows);
    room_.weights = own.take<RoundedDot::Register>(kBlockSize / kTileDepth * kRows);
    room_.pairs[kKeys] = own.take<float>(kSpanBlocks * kBlockSize * kv.key_size / 2);
    room_.pairs[kValues] = own.take<float>(kSpanBlocks * kBlockSize * kv.value_size / 2);
  }

  void start() const { configure_tiles(height_, kSide, kSide); }

  template <class Body>
  void for_each_group(const BlockProducts& blocks, Index queries, Body body) const {
    TileBlockProducts products(blocks, room_, queries > kRows);
    for (Index first = 0; first < queries; first += kRows)
      body(products, first, lesser(kRows, queries - first));
  }
};

}  // namespace kvpass::KVPASS_VARIANT
