// Flash attention over the paged pool.
//
// The context is cut into spans at fixed positions. A query takes a softmax within each span, and
// merges the spans from first to last. One thread may do all of a query's spans, or many threads
// one each: the arithmetic is the same.
//
// A draft token's ancestors lie in slots, with other branches between them. Their scores move to their
// positions for the softmax and back afterwards, so every sum is that of plain decoding.
#pragma once

#include "block_products.h"

namespace kvpass::KVPASS_VARIANT {

constexpr Index kSpan = kSpanBlocks * kBlockSize;
constexpr float kMasked = -__builtin_inff();

template <class Multiplier>
class AttentionKernel {
 public:
  AttentionKernel(const Attend& op, const Step& step, int threads, Carver& shared, Carver& own)
      : op_(op),
        step_(step),
        format_(op.kv.bits, op.kv.key_size, op.kv.value_size),
        group_(heads_in_unit(op)),
        groups_(op.heads / group_),
        padded_size_(round_up(op.kv.value_size, kLanes)),
        state_size_(padded_size_ + kLanes),
        units_(Index(step.tiles.size()) * groups_),
        spans_(most_spans(op, step)),
        split_(threads > 1 && spans_ > 1 && units_ < 4 * threads &&
               units_ * spans_ <= kMostStateFloats / (greater(1, most_tokens(step)) * group_ * state_size_)),
        multiplier_(op, most_tokens(step) * group_, own),
        most_queries_(multiplier_.padded_queries) {
    span_states_ = split_ ? shared.take<float>(units_ * spans_ * most_queries_ * state_size_) : nullptr;
    queries_ = own.take<float>(most_queries_ * op.kv.key_size);
    const bool is_latent = op.value_q.var >= 0;
    value_queries_ = own.take<float>(is_latent * most_queries_ * op.kv.value_size);
    turned_ = own.take<float>(is_latent * kSpanBlocks * BlockProducts::turned_floats(op.kv));
    scores_ = own.take<float>(Multiplier::kRows * kSpan);
    work_.stride = BlockProducts::work_width(op.kv, format_);
    work_.data = own.take<float>(kOuterRows * work_.stride);
    spread_ = own.take<std::uint8_t>(kBlockSize * work_.stride);
    latest_ = own.take<float>(most_queries_ * state_size_);
    merged_ = own.take<float>(most_queries_ * state_size_);
  }

  void run(Worker& worker) const {
    multiplier_.start();
    if (split_) {
      // In runs of spans, as the end of one fetches the start of the next.
      Index loaded = -1;
      for_each_row(worker, units_ * spans_, [&](Index task) {
        const Unit unit = unit_at(task / spans_);
        const Index span = first_span(unit) + task % spans_;
        if (!reads(unit, span)) return;
        if (loaded != task / spans_) load_queries(unit);
        loaded = task / spans_;
        attend(unit, span, span_states(task / spans_, task % spans_));
      });
      worker.team.barrier(worker.ahead);
    }
    for_each_task(worker, units_, [&](Index task) {
      const Unit unit = unit_at(task);
      if (!split_) load_queries(unit);
      for (Index query = 0; query < unit.queries; ++query) start(merged_ + query * state_size_, unit, query);
      for (Index i = 0, span = first_span(unit); i < spans_; ++i, ++span) {
        if (!reads(unit, span)) continue;
        float* states = split_ ? span_states(task, i) : latest_;
        if (!split_) attend(unit, span, states);
        for (Index query = 0; query < unit.queries; ++query) {
          merge(merged_ + query * state_size_, states + query * state_size_);
        }
      }
      write_outputs(unit);
    });
  }

 private:
  static constexpr Index kMostStateFloats = 1 << 28;

  // The queries of one tile, for some heads that share a KV head, token by token.
  struct Unit {
    const QueryTile& tile;
    Index first_head, queries;
  };

  // All of a KV head's. But a latent has up to 128 wide ones, which would leave threads idle and caches full.
  static Index heads_in_unit(const Attend& op) {
    const Index all = op.heads / op.kv.kv_heads;
    for (Index some = 24; op.value_q.var >= 0 && some >= 12; --some) {
      if (all % some == 0) return some;
    }
    return all;
  }

  // What a query adds to its scores in a span.
  struct Bias {
    const float* values;
    float slope;
    Index distance;  // of the span's start from the query
  };

  static Index most_tokens(const Step& step) {
    Index most = 0;
    for (const QueryTile& tile : step.tiles) most = greater(most, tile.rows);
    return most;
  }

  // A tile lies in one block, so a window bounds its spans however long the text is.
  static Index most_spans(const Attend& op, const Step& step) {
    const Index all = step.last_position / kSpan + 1;
    return op.window ? lesser(all, ceil_div(op.window - 1 + step.most_ahead, kSpan) + 1) : all;
  }

  Index first_span(const Unit& unit) const {
    return greater(0, unit.tile.last_position / kSpan + 1 - spans_);
  }

  // Late tiles have the most to read, so they go first.
  Unit unit_at(Index i) const {
    const QueryTile& tile = step_.tiles[step_.tiles.size() - 1 - i / groups_];
    return {tile, i % groups_ * group_, tile.rows * group_};
  }

  Index token_of(const Unit& unit, Index query) const { return unit.tile.first_row + query / group_; }
  Index head_of(const Unit& unit, Index query) const { return unit.first_head + query % group_; }

  // A query's state is its weighted sum of values, then its largest score and its sum of weights.
  float& largest(float* state) const { return state[padded_size_]; }
  float& total(float* state) const { return state[padded_size_ + 1]; }

  void clear(float* state) const {
    for (Index j = 0; j < state_size_; j += kLanes) store(state + j, Vec{});
    largest(state) = kMasked;
  }

  // A sink is the first key of every query.
  void start(float* state, const Unit& unit, Index query) const {
    clear(state);
    if (!op_.sinks.data) return;
    largest(state) = row(op_.sinks, 0)[head_of(unit, query)];
    total(state) = 1;
  }

  float* span_states(Index unit, Index span) const {
    return span_states_ + (unit * spans_ + span) * most_queries_ * state_size_;
  }

  // The positions that a token reads in a span, counted from the span's start.
  Range visible(Index token, Index span) const {
    const Index position = step_.positions[token], start = span * kSpan;
    const Index reach = op_.chunked ? position % op_.window + 1 : op_.window;
    return {reach ? greater(0, position + 1 - reach - start) : 0,
            lesser(step_.horizons[token] + 1 - start, kSpan)};
  }

  bool reads(const Unit& unit, Index span) const {
    for (Index i = 0; i < unit.tile.rows; ++i) {
      const Range range = visible(unit.tile.first_row + i, span);
      if (range.begin < range.end) return true;
    }
    return false;
  }

  void load_queries(const Unit& unit) const {
    const Index size = op_.kv.key_size;
    for (Index query = 0; query < unit.queries; ++query) {
      const Index token = token_of(unit, query);
      rotate(op_.rotary, token, row(op_.q, token) + head_of(unit, query) * size, queries_ + query * size,
             size);
      if (!op_.value_q.data) continue;
      const Index latent = op_.kv.value_size;
      convert_row(row(op_.value_q, token) + head_of(unit, query) * latent, value_queries_ + query * latent,
                  latent);
    }
  }

  void attend(const Unit& unit, Index span, float* states) const {
    const QueryTile& tile = unit.tile;
    const Index* sealed = step_.sealed_table(op_.kv, tile);
    const Index kv_head = unit.first_head / (op_.heads / op_.kv.kv_heads);
    // If one group of queries alone reads the blocks, they take turns in one place, which stays in the cache.
    const Index places = unit.queries > Multiplier::kRows ? kSpanBlocks : 1;
    TurnedBlocks turned{turned_, places, BlockProducts::turned_floats(op_.kv), {}};
    const BlockProducts blocks{{op_.kv, format_, step_.block_table(op_.kv, tile), sealed, kv_head,
                                tile.last_position / kBlockSize, work_, spread_, BlockProducts::can_pair(op_),
                                turned}};
    multiplier_.for_each_group(blocks, unit.queries, [&](auto& products, Index first, Index rows) {
      attend_rows(products, rows, unit, span, first, {states + first * state_size_, state_size_});
    });
  }

  template <class Products>
  void attend_rows(Products& blocks, Index rows, const Unit& unit, Index span, Index first,
                   PerQuery states) const {
    Range ranges[Multiplier::kRows], any{kSpan, 0};
    for (int r = 0; r < rows; ++r) {
      clear(states[r]);
      ranges[r] = visible(token_of(unit, first + r), span);
      if (ranges[r].begin >= ranges[r].end) continue;
      const Index token = token_of(unit, first + r);
      const Index last_slot = step_.horizons[token] + step_.slots[token] - step_.positions[token];
      const Index end = lesser(last_slot + 1 - span * kSpan, kSpan);
      any = {lesser(any.begin, ranges[r].begin), greater(any.end, end)};
    }
    if (any.begin >= any.end) return;
    const Index span_block = span * kSpanBlocks, first_block = span_block + any.begin / kBlockSize;
    const Index grain = blocks.is_read_whole(first_block) ? kBlockSize : kLanes;
    const Range computed{any.begin / grain * grain, round_up(any.end, kLanes)};
    const PerQuery queries{queries_ + first * op_.kv.key_size, op_.kv.key_size};
    const PerQuery value_queries{value_queries_ + first * op_.kv.value_size, op_.kv.value_size};

    for_each_block(computed, [&](Index start, Range slots) {
      const Index block = span_block + start / kBlockSize;
      const bool is_last = start + kBlockSize >= any.end;
      const void* next = is_last ? blocks.address(first_block, kValues) : blocks.address(block + 1, kKeys);
      blocks.score(rows, queries, block, slots, {scores_ + start, kSpan}, next);
      if (op_.value_q.data) blocks.score_values(rows, value_queries, block, {scores_ + start, kSpan});
    });
    for (int r = 0; r < rows; ++r) {
      const Index token = token_of(unit, first + r);
      const Bias bias{op_.bias.data ? row(op_.bias, token) + span * kSpan : nullptr,
                      op_.slopes.data ? row(op_.slopes, 0)[head_of(unit, first + r)] : 0,
                      span * kSpan - step_.positions[token]};
      float* scores = scores_ + r * kSpan;
      const Index moved = displaced_in_sight(token, span, ranges[r]);
      move_to_positions(scores, token, moved);
      weigh(scores, computed, ranges[r], bias, blocks.in_pairs, states[r]);
      move_to_slots(scores, token, moved);
    }
    // Not in whole vectors: a slot past the last position may hold anything, and 0 * NaN is NaN.
    for_each_block(any, [&](Index start, Range slots) {
      const Index block = span_block + start / kBlockSize;
      const bool is_last = start + kBlockSize >= any.end;
      const void* next = blocks.address(lesser(block + 1, blocks.own), is_last ? kKeys : kValues);
      blocks.add_values(rows, {scores_ + start, kSpan}, block, slots, states, next);
    });
  }

  // How many of the token and its ancestors are displaced, and visible in this span.
  Index displaced_in_sight(Index token, Index span, Range visible) const {
    if (step_.positions[token] / kSpan != span) return 0;
    Index count = 0;
    for (; count < visible.end - visible.begin && step_.is_displaced(token); token = step_.parents[token]) {
      ++count;
    }
    return count;
  }

  // Ancestors first, as a token's position may be the slot of one of them.
  void move_to_positions(float* scores, Index token, Index count) const {
    if (count == 0) return;
    move_to_positions(scores, step_.parents[token], count - 1);
    scores[step_.positions[token] % kSpan] = scores[step_.slots[token] % kSpan];
  }

  void move_to_slots(float* weights, Index token, Index count) const {
    for (; count > 0; --count, token = step_.parents[token]) {
      float& weight = weights[step_.positions[token] % kSpan];
      weights[step_.slots[token] % kSpan] = weight;
      weight = 0;
    }
  }

  // Calls body(where the block starts, its slots in the range).
  template <class Body>
  static KVPASS_INLINE void for_each_block(Range range, Body body) {
    for (Index start = range.begin / kBlockSize * kBlockSize; start < range.end; start += kBlockSize) {
      body(start, Range{greater(range.begin - start, 0), lesser(range.end - start, kBlockSize)});
    }
  }

  // Turns a query's scores into softmax weights, which are zero outside `visible`.
  void weigh(float* scores, Range computed, Range visible, const Bias& bias, bool is_rough,
             float* state) const {
    const float softcap = op_.softcap;
    // Most spans are wholly visible, and their scores need only be scaled, which keeps their order.
    const bool is_plain = !bias.values && bias.slope == 0 && softcap <= 0 && op_.scale > 0 &&
                          visible.begin == 0 && visible.end == kSpan;
    Vec top = splat(kMasked), scale = splat(op_.scale);
    if (is_plain) {
      Vec tops[4] = {top, top, top, top};
      KVPASS_UNROLL for (Index j = 0; j < kSpan; j += kLanes) {
        tops[j / kLanes % 4] = larger(load(scores + j), tops[j / kLanes % 4]);
      }
      top = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3])) * scale;
    } else {
      for (Index j = computed.begin; j < computed.end; j += kLanes) {
        Vec score = load(scores + j) * scale;
        if (softcap > 0) score = tanh(score / softcap) * softcap;
        if (bias.values) score += load(bias.values + j, visible.end - j);
        if (bias.slope != 0) score += (lane_numbers() + float(bias.distance + j)) * bias.slope;
        if (j < visible.begin || j + kLanes > visible.end) {
          const Vec at = lane_numbers() + float(j);
          score = ((at >= float(visible.begin)) & (at < float(visible.end))) ? score : splat(kMasked);
        }
        top = larger(score, top);
        store(scores + j, score);
      }
      scale = splat(1);
    }
    largest(state) = largest_lane(top);
    const float shift = largest(state) == kMasked ? 0 : largest(state);
    const auto exponentiate = [&](auto exponential) {
      Vec sum{};
#pragma GCC unroll 4
      for (Index j = computed.begin; j < computed.end; j += kLanes) {
        const Vec weight = exponential(load(scores + j) * scale - shift);
        sum += weight;
        store(scores + j, weight);
      }
      total(state) = sum_lanes(sum);
    };
    is_rough ? exponentiate([](Vec x) { return rough_exp(x); }) : exponentiate([](Vec x) { return exp(x); });
  }

  void merge(float* into, float* from) const {
    if (total(from) == 0) return;
    const float top = largest(into) > largest(from) ? largest(into) : largest(from);
    const Vec old_share = exp(splat(largest(into) - top)), new_share = exp(splat(largest(from) - top));
    for (Index j = 0; j < padded_size_; j += kLanes) {
      store(into + j, madd(load(from + j), new_share, load(into + j) * old_share));
    }
    total(into) = total(into) * old_share[0] + total(from) * new_share[0];
    largest(into) = top;
  }

  void write_outputs(const Unit& unit) const {
    const Index size = op_.kv.value_size;
    for (Index query = 0; query < unit.queries; ++query) {
      float* state = merged_ + query * state_size_;
      float* out = row(op_.out, token_of(unit, query)) + head_of(unit, query) * size;
      // A query that the bias hides from every key yields zeros, as in torch.
      const float scale = total(state) == 0 ? 0 : 1 / total(state);
      for (Index j = 0; j < size; j += kLanes) store(out + j, load(state + j) * scale, size - j);
    }
  }

  const Attend& op_;
  const Step& step_;
  SealedFormat format_;
  Index group_, groups_, padded_size_, state_size_, units_, spans_;
  bool split_;  // too few units to keep the threads busy, so each span is a task
  Multiplier multiplier_;
  Index most_queries_;
  float *span_states_, *queries_, *value_queries_, *turned_, *scores_, *latest_, *merged_;
  PerQuery work_;
  std::uint8_t* spread_;
};

template <class Multiplier>
Scratch scratch(const Attend& op, const Step& step, Index, int threads) {
  Carver shared, own;
  AttentionKernel<Multiplier>(op, step, threads, shared, own);
  return {shared.used, own.used};
}

template <class Multiplier>
void run(const Attend& op, const Step& step, Index, Worker& worker) {
  Carver shared{worker.shared}, own{worker.own};
  AttentionKernel<Multiplier>(op, step, worker.team.size, shared, own).run(worker);
}

}  // namespace kvpass::KVPASS_VARIANT
