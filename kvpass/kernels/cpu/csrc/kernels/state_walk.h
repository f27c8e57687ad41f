// Takes a strip of a state's columns through a sequence's visits. No column affects another and no sum
// crosses lanes, so the bits depend neither on the strips nor on where a step begins.
#pragma once

#include "../ops/recurrent.h"
#include "activations.h"

namespace kvpass::KVPASS_VARIANT {

// A strip of 128 rows then stays in the L1 cache from token to token.
constexpr int kStripVectors = 4;
constexpr Index kStrip = kStripVectors * kLanes;
// Of a head's columns. Whole rows of a pool are read faster than parts of them.
constexpr Index kTaskColumns = 256;

// A token's inputs lie pages from the last one's, where the CPU's own prefetcher does not look.
constexpr Index kVisitsAhead = 4;

KVPASS_INLINE void prefetch_run(const float* p, Index count) {
  for (Index bytes = 0; bytes < count * Index(sizeof(float)); bytes += kCacheLine) prefetch(p, bytes);
}

// `Vectors` whole vectors of columns, or if that is 0, the fewer columns that end a head.
template <int Vectors>
struct Strip {
  static constexpr int kVectors = Vectors ? Vectors : 1;

  Index head, key_head;  // neighbouring heads may share the second
  Index column, left;    // the column counts through all heads, as the result's do
  const float* from;
  Index from_stride;
  float* to;  // it may be `from`
  Index to_stride;

  KVPASS_INLINE Vec get(const float* p, int v) const {
    return Vectors ? load(p + v * kLanes) : load(p, left);
  }
  KVPASS_INLINE void put(float* p, int v, Vec x) const {
    Vectors ? store(p + v * kLanes, x) : store(p, x, left);
  }
  KVPASS_INLINE Vec of(const Operand& operand, Index i, int v) const {
    return get(row(operand, i) + column, v);
  }
  KVPASS_INLINE void will_use(const Operand& operand, Index i) const {
    prefetch_run(row(operand, i) + column, kVectors * kLanes);
  }
  KVPASS_INLINE Vec before(Index i, int v) const { return get(from + i * from_stride, v); }
  KVPASS_INLINE void after(Index i, int v, Vec x) const { put(to + i * to_stride, v, x); }
};

inline Index heads_a_key(const CausalConv&) { return 1; }
inline Index heads_a_key(const DeltaRule& op) { return op.state.heads * op.state.rows / op.k.width; }
inline Index heads_a_key(const SelectiveScan& op) { return op.state.heads * op.state.rows / op.b.width; }

struct WalkScratch {
  WalkScratch(const LayerState& state, Carver& own)
      : carried(own.take<float>(state.rows * kStrip)),
        zeros(own.take<float>(kStrip)),
        factors(own.take<float>(2 * round_up(state.rows, kLanes))) {}

  float *carried, *zeros;
  float* factors;  // for the kernel: two for each row
};

inline Scratch walk_scratch(const LayerState& state) {
  Carver own;
  WalkScratch{state, own};
  return {0, own.used};
}

template <int Vectors, class Op>
void walk_strip(const Op& op, const std::vector<Visit>& visits, Index head, Index first,
                const WalkScratch& scratch) {
  const LayerState& state = op.state;
  const auto in_pool = [&](Index block) {
    return row(state.blocks, block) + head * state.rows * state.columns + first;
  };
  Strip<Vectors> strip{head,
                       head / heads_a_key(op),
                       head * state.columns + first,
                       state.columns - first,
                       scratch.zeros,
                       0,
                       nullptr,
                       0};
  for (std::size_t i = 0; i < visits.size(); ++i) {
    const auto [token, loaded, stored] = visits[i];
    if (i + kVisitsAhead < visits.size()) prepare(op, strip, visits[i + kVisitsAhead][0]);
    if (loaded == kZeros) strip.from = scratch.zeros, strip.from_stride = 0;
    if (loaded >= 0) strip.from = in_pool(loaded), strip.from_stride = state.columns;
    strip.to = stored < 0 ? scratch.carried : in_pool(stored);
    strip.to_stride = stored < 0 ? kStrip : state.columns;
    advance(op, strip, token, scratch.factors);
    strip.from = strip.to, strip.from_stride = strip.to_stride;
  }
}

// Calls advance(op, strip, row, factors) for each visit and strip, and prepare(op, strip, row) a little
// before.
template <class Op>
void walk(const Op& op, const Step& step, Worker& worker) {
  const LayerState& state = op.state;
  Carver own{worker.own};
  const WalkScratch scratch(state, own);
  for (Index j = 0; j < kStrip; ++j) scratch.zeros[j] = 0;
  const Index parts = ceil_div(state.columns, kTaskColumns), tasks = state.heads * parts;
  for_each_task(worker, tasks * step.visits.size(), [&](Index task) {
    const std::vector<Visit>& visits = step.visits[task / tasks];
    const Index head = task % tasks / parts, start = task % parts * kTaskColumns;
    const Index end = lesser(state.columns, start + kTaskColumns);
    Index at = start;
    for (; at + kStrip <= end; at += kStrip) walk_strip<kStripVectors>(op, visits, head, at, scratch);
    for (; at + kLanes <= end; at += kLanes) walk_strip<1>(op, visits, head, at, scratch);
    if (at < end) walk_strip<0>(op, visits, head, at, scratch);
  });
}

}  // namespace kvpass::KVPASS_VARIANT
