// A linear layer: shares out the weights' rows, and applies bias, activation, gate and residual to
// the sums while they are still in the cache.
#pragma once

#include "activations.h"
#include "matmul.h"
#include "packed_matmul.h"

namespace kvpass::KVPASS_VARIANT {

// Outputs in a task. For few tokens, long tasks are what streams at the memory's full speed.
constexpr Index kStreamedRows = 1024;

// What one task computes: some outputs for a batch of the step's tokens.
struct Task {
  Index first_token, tokens, first, count;
};

// One of a token's choices of expert.
struct Choice {
  Index token, rank;
};

// The tokens that meet the same rows of the weights: all of the step's, or some that chose one expert.
struct Group {
  Index tokens, outputs;
  Index first_row = 0;
  const Choice* choices = nullptr;

  // Where a token's `width` columns lie.
  float* in(const Operand& operand, Index width, Index token) const {
    if (!choices) return row(operand, token);
    return row(operand, choices[token].token) + (operand.width > width ? choices[token].rank * width : 0);
  }
};

inline bool may_multiply_bf16(const Linear& op) {
  return op.round_inputs && op.weights[0].dtype == DType::bf16;
}

// The products of a linear whose weights are floats. The other Products have the same members.
template <class Dot>
class DenseProducts {
  // Reading weights in place beats repacking them for a handful of tokens, and for up to kFewTokens
  // while their inputs fit in the L2 cache.
  static constexpr Index kHandful = 16, kFewTokens = 30, kCachedInputBytes = 384 << 10;
  using Register = typename Dot::Register;

  const Linear& op_;
  Matmul<Dot> matmul_;
  Quad* totals_ = nullptr;
  Register* panel_ = nullptr;

 public:
  static constexpr Index kFewestRows = 48, kRowUnit = kTileRows;
  // At most so many times the room for single tokens' inputs is taken by those of a group.
  static constexpr Index kInputPadding = 1;
  const Index batch = matmul_.tokens, pieces = matmul_.tiles;
  const bool is_streamed =
      batch <= kHandful ||
      (batch <= kFewTokens && batch * matmul_.steps * Index(sizeof(Register)) <= kCachedInputBytes);
  const Index most_rows = is_streamed ? kStreamedRows : matmul_.panelled_rows();
  // The odd cache line keeps the tokens' sums out of each other's cache sets.
  const Index stride = most_rows + is_streamed * kCacheLine / sizeof(float);

  DenseProducts(const Linear& op, Index tokens, Carver& shared, Carver& own)
      : op_(op), matmul_{op.weights[0].width, tokens} {
    matmul_.inputs = shared.take<Register>(tokens * matmul_.steps);
    if (is_streamed) {
      totals_ = own.take<Quad>(tokens);
    } else {
      panel_ = own.take<Register>(Matmul<Dot>::kPanelRows * matmul_.slab_steps);
    }
  }

  // One of the `pieces` of the inputs, which come before any product.
  [[gnu::noinline]] void prepare(Index piece, const Group& group) const {
    matmul_.pack_inputs(piece * matmul_.tile_size,
                        [&](Index token) { return group.in(op_.x, matmul_.width, token); });
  }

  ReadAhead streams_of(Index weight, const Task& task) const {
    return Matmul<Dot>::streams_of(op_.weights[weight], task.first, task.count);
  }

  // Returns the sums for some rows of one weight, as [token][stride] within `sums`.
  const float* multiply(Index weight, const Task& task, float* sums) const {
    const Operand& matrix = op_.weights[weight];
    if (is_streamed) {
      Matmul<Dot>::with_stored(matrix, [&](auto type) {
        matmul_.template few_tokens<decltype(type)>(matrix, task.first, task.count, sums, stride, totals_);
      });
    } else {
      matmul_.many_tokens(matrix, task.first, task.count, sums, stride, panel_);
    }
    return sums;
  }
};

// Each weight has its own format and its own factors for the inputs, so each gets them rounded anew.
template <class Band>
class PackedProducts {
  using Matmul = PackedMatmul<Band>;
  static constexpr Index kStreamedTokens = 32;

  const Linear& op_;
  Index tokens_, slabs_;
  RoundedSlab* inputs_;  // [weight][batch][slab][token]
  typename Band::Room* room_;

  Matmul matmul(Index weight, Index first_token) const {
    const Index tokens = lesser(batch, tokens_ - first_token);
    return {op_.weights[weight], tokens, inputs_ + (weight * tokens_ + first_token) * slabs_};
  }

 public:
  static constexpr Index kFewestRows = kBand, kRowUnit = kBand, kInputPadding = 1;
  const Index batch =
      lesser(tokens_, round_up(ceil_div(tokens_, ceil_div(tokens_, kBatchTokens)), Band::kTokens));
  const Index pieces = tokens_ * op_.weights.size();
  const bool is_streamed = tokens_ <= kStreamedTokens;
  const Index most_rows = is_streamed ? kStreamedRows : Band::kTaskBands * kBand;
  // The odd cache line keeps the tokens' sums out of each other's cache sets.
  const Index stride = most_rows + kBand + kPanel;

  PackedProducts(const Linear& op, Index tokens, Carver& shared, Carver& own)
      : op_(op),
        tokens_(tokens),
        slabs_(Matmul::slabs_of(op.weights[0].width)),
        inputs_(shared.take<RoundedSlab>(op.weights.size() * slabs_ * tokens)),
        room_(own.take<typename Band::Room>(1)) {}

  [[gnu::noinline]] void prepare(Index piece, const Group& group) const {
    const Index weights = op_.weights.size(), token = piece / weights;
    matmul(piece % weights, token - token % batch)
        .round_inputs(group.in(op_.x, op_.weights[0].width, token), token % batch);
  }

  ReadAhead streams_of(Index weight, const Task& task) const {
    return Matmul{op_.weights[weight], lesser(batch, tokens_), nullptr}.streams_of(task.first, task.count);
  }

  const float* multiply(Index weight, const Task& task, float* sums) const {
    return matmul(weight, task.first_token).multiply(task.first, task.count, sums, stride, *room_);
  }
};

// The outputs in a task: a part of a thread's share of what is left, so threads of unequal speed finish
// together.
template <class Products>
Index share_of(Index left, Index most, int threads) {
  constexpr Index kPercentAtOnce = 85;
  const Index part = left * kPercentAtOnce / (100 * threads);
  return lesser(most, round_up(greater(Products::kFewestRows, part), Products::kRowUnit));
}

// Some thread calls body(batch, first, count) for each run of each batch's outputs.
template <class Products, class MostRows, class Body>
void share_out(Worker& worker, Index batches, Index outputs, MostRows most_rows, Body body) {
  const Index total = batches * outputs;
  const auto share_from = [&](Index begin) {
    const Index most = lesser(outputs - begin % outputs, most_rows(begin / outputs));
    return share_of<Products>(total - begin, most, worker.team.size);
  };
  for (Index task = worker.thread, passed = 0, begin = 0;; task = worker.team.next_task()) {
    for (; passed < task && begin < total; ++passed) begin += share_from(begin);
    if (begin == total) return;
    body(begin / outputs, begin % outputs, share_from(begin));
  }
}

// Writes a task's outputs. Its sums are [token][stride].
[[gnu::noinline]] inline void finish(const Linear& op, const Group& group, const Task& task,
                                     const float* sums, const float* up_sums, Index stride) {
  constexpr Index kLead = 8;
  const Index first = task.first, count = task.count;
  const Activation activation = op.activation;
  const float* bias = op.bias.data ? row(op.bias, 0) + group.first_row + first : nullptr;
  for (Index t = 0; t < task.tokens; ++t) {
    float* out = group.in(op.out, group.outputs, task.first_token + t) + first;
    const float* residual = op.residual.data ? row(op.residual, task.first_token + t) + first : nullptr;
    // These short runs, a whole row apart, defeat the hardware's prefetcher.
    for (Index at = 0; at < 4 * count + kCacheLine && t + kLead < task.tokens; at += kCacheLine) {
      prefetch(out, 4 * kLead * op.out.stride + at);
      if (residual) prefetch(residual, 4 * kLead * op.residual.stride + at);
    }
    for (Index i = 0; i < count; i += kLanes) {
      const Index left = count - i;
      Vec y = load(sums + t * stride + i, left);
      if (bias) y += load(bias + i, left);
      y = activate(activation, y);
      if (up_sums) {
        Vec up = load(up_sums + t * stride + i, left);
        if (bias) up += load(bias + group.outputs + i, left);
        y *= up;
      }
      if (residual) y += load(residual + i, left);
      store(out + i, y, left);
    }
  }
}

template <class Products>
class LinearKernel {
 public:
  [[gnu::noinline]] LinearKernel(const Linear& op, const Group& group, Carver& shared, Carver& own)
      : products(op, group.tokens, shared, own),
        op_(op),
        group_(group),
        sums_(own.take<float>(products.batch * products.stride)),
        up_sums_(op.gated ? own.take<float>(products.batch * products.stride) : nullptr) {}

  // Not inlined, so that linears and experts share one copy of the tiles.
  [[gnu::noinline]] void compute(const Task& task) const {
    const auto multiply = [&](Index weight, Task part, Index offset, float* sums) {
      part.first += group_.first_row + offset;
      return products.multiply(weight, part, sums);
    };
    if (op_.gated) {
      const bool is_stacked = op_.weights.size() == 1;
      const float* gate = multiply(0, task, 0, sums_);
      const float* up = multiply(!is_stacked, task, is_stacked * group_.outputs, up_sums_);
      return finish(op_, group_, task, gate, up, products.stride);
    }
    for (Index weight = 0, offset = 0; weight < Index(op_.weights.size()); ++weight) {
      const Index rows = op_.weights[weight].rows;
      Task part = task;
      part.first = greater(task.first, offset);
      part.count = lesser(task.first + task.count, offset + rows) - part.first;
      if (part.count > 0)
        finish(op_, group_, part, multiply(weight, part, -offset, sums_), nullptr, products.stride);
      offset += rows;
    }
  }

  const Products products;

 private:
  const Linear& op_;
  Group group_;
  float *sums_, *up_sums_;  // [batch][stride]
};

// One token's inputs take each thread less time to prepare than to wait for.
constexpr bool prepares_own_inputs(Index rows) { return rows == 1; }

template <class Products>
Scratch scratch(const Linear& op, const Step&, Index rows, int) {
  Carver shared, own;
  LinearKernel<Products>(op, {rows, op.out.width}, shared, own);
  return {shared.used, own.used + (prepares_own_inputs(rows) ? shared.used : 0)};
}

template <class Products>
void aim(const Linear& op, Index rows, Worker& worker) {
  Carver none;
  const Products products(op, rows, none, none);
  if (!products.is_streamed) return;
  Task task{0, rows, 0, 0};
  for (int thread = 0; thread <= worker.thread; ++thread) {
    const Index left = op.out.width - (task.first += task.count);
    task.count = share_of<Products>(left, lesser(left, products.most_rows), worker.team.size);
  }
  if (task.count == 0) return;
  Index weight = 0;
  for (; task.first >= op.weights[weight].rows; ++weight) task.first -= op.weights[weight].rows;
  task.count = lesser(task.count, op.weights[weight].rows - task.first);
  worker.ahead = products.streams_of(weight, task);
  worker.ahead.bytes = lesser(worker.ahead.bytes, ReadAhead::kMostBytes);
}

template <class Products>
void run(const Linear& op, const Step&, Index rows, Worker& worker) {
  Carver shared{worker.shared}, own{worker.own};
  const Group all{rows, op.out.width};
  const bool is_own = prepares_own_inputs(rows);
  const LinearKernel<Products> kernel(op, all, is_own ? own : shared, own);
  const Products& products = kernel.products;
  if (is_own) {
    for (Index piece = 0; piece < products.pieces; ++piece) products.prepare(piece, all);
  } else {
    for_each_row(worker, products.pieces, [&](Index piece) { products.prepare(piece, all); });
    worker.team.barrier(worker.ahead);
  }
  share_out<Products>(
      worker, ceil_div(rows, products.batch), all.outputs, [&](Index) { return products.most_rows; },
      [&](Index batch, Index first, Index count) {
        const Index first_token = batch * products.batch;
        kernel.compute({first_token, lesser(products.batch, rows - first_token), first, count});
      });
}

}  // namespace kvpass::KVPASS_VARIANT
