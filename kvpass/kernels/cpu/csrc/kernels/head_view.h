// What attention's products are told. These types are the same in every variant, so that one which extends
// another can leave the products of floats to it.
#pragma once

#include "../ops/attention.h"
#include "../sealed_format.h"
#include "../simd/stored.h"

namespace kvpass {

constexpr Index kSpanBlocks = 4;

struct Range {
  Index begin, end;
};

// A matrix with a row for each query. Its rows are padded to whole vectors.
struct PerQuery {
  float* data;
  Index stride;

  KVPASS_INLINE float* operator[](Index query) const { return data + query * stride; }
  KVPASS_INLINE PerQuery from(Index query) const { return {(*this)[query], stride}; }
};

// Where the last few blocks' values lie transposed.
struct TurnedBlocks {
  float* room;
  Index places;  // each of `floats`
  Index floats;
  Index held[kSpanBlocks];  // one more than the block in each place
};

// One KV head of one sequence, as a query in the block `own` sees it.
struct HeadView {
  const LayerKV& kv;
  const SealedFormat& format;
  const Index *exact_blocks, *sealed_blocks;
  Index kv_head, own;
  PerQuery work;
  std::uint8_t* spread;  // room for kBlockSize * work_width codes
  bool in_pairs;         // exact blocks are multiplied as bf16
  TurnedBlocks& turned;

  KVPASS_INLINE bool is_sealed(Index block) const { return kv.bits && block > 0 && block < own; }
};

// In float_products.h. They take up to kOuterRows queries, and do as BlockProducts' members of their names.
namespace KVPASS_FULL_VARIANT::in_floats {
void score(const HeadView&, Index rows, PerQuery queries, Index block, Range slots, PerQuery scores,
           const void* next);
void score_values(const HeadView&, Index rows, PerQuery queries, Index block, PerQuery scores);
void add_values(const HeadView&, Index rows, PerQuery weights, Index block, Range slots, PerQuery sums,
                const void* next);
// An exact block of bf16 values, as [pair of channels][slot].
const float* turned_pairs(const HeadView&, Index block);
}  // namespace KVPASS_FULL_VARIANT::in_floats

namespace in_floats = KVPASS_FULL_VARIANT::in_floats;

}  // namespace kvpass
