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

// The products of a linear whose weights are of type W. PackedProducts has the same members.
template <class Dot, class W>
class DenseProducts {
  // Reading weights in place beats repacking them for a handful of tokens, and for up to kFewTokens
  // while their inputs fit in the L2 cache.
  static constexpr Index kHandful = 16, kFewTokens = 64, kCachedInputBytes = 384 << 10;
  using Register = typename Dot::Register;

  const Linear& op_;
  Matmul<Dot> matmul_;
  bool few_;
  Quad* totals_ = nullptr;
  Register* panel_ = nullptr;

 public:
  static constexpr Index kFewestRows = 48, kRowUnit = kTileRows, kPercentAtOnce = 50;
  const Index batch = matmul_.tokens;
  const Index most_rows = few_ ? kStreamedRows : Matmul<Dot>::kPanelRows, stride = most_rows;

  DenseProducts(const Linear& op, Index tokens, Carver& shared, Carver& own)
      : op_(op),
        matmul_{op.x.width, tokens},
        few_(tokens <= kHandful || (tokens <= kFewTokens &&
                                    tokens * matmul_.steps * Index(sizeof(Register)) <= kCachedInputBytes)) {
    matmul_.inputs = shared.take<Register>(tokens * matmul_.steps);
    if (few_) {
      totals_ = own.take<Quad>(tokens);
    } else {
      panel_ = own.take<Register>(most_rows * matmul_.slab_steps);
    }
  }

  void prepare_inputs(Worker& worker) const {
    for_each_task(worker, matmul_.tiles,
                  [&](Index tile) { matmul_.pack_inputs(op_.x, tile * matmul_.tile_size); });
  }

  // Returns the sums for some rows of one weight, as [token][stride] within `sums`.
  const float* multiply(Index weight, const Task& task, float* sums) const {
    if (few_) {
      matmul_.template few_tokens<W>(op_.weights[weight], task.first, task.count, sums, stride, totals_);
    } else {
      matmul_.template many_tokens<W>(op_.weights[weight], task.first, task.count, sums, stride, panel_);
    }
    return sums;
  }
};

// Each weight has its own format and its own factors for the inputs, so each gets them rounded anew.
class PackedProducts {
  // A batch is small enough for its inputs and sums to stay in the L2 cache.
  static constexpr Index kStreamedTokens = 32, kBatchTokens = 135;

  const Linear& op_;
  Index tokens_, slabs_;
  RoundedSlab* inputs_;  // [weight][batch][slab][token]
  PackedMatmul::Room* room_;

  PackedMatmul matmul(Index weight, Index first_token) const {
    const Index tokens = lesser(batch, tokens_ - first_token);
    return {op_.weights[weight], tokens, inputs_ + (weight * tokens_ + first_token) * slabs_};
  }

 public:
  static constexpr Index kFewestRows = kBand, kRowUnit = kBand, kPercentAtOnce = 80;
  const Index batch =
      lesser(tokens_, round_up(ceil_div(tokens_, ceil_div(tokens_, kBatchTokens)), kPackedTokens));
  const Index most_rows = tokens_ <= kStreamedTokens ? kStreamedRows : 2 * kBand;
  // The odd cache line keeps the tokens' sums out of each other's cache sets.
  const Index stride = most_rows + kBand + kPanel;

  PackedProducts(const Linear& op, Index tokens, Carver& shared, Carver& own)
      : op_(op),
        tokens_(tokens),
        slabs_(PackedMatmul::slabs_of(op.x.width)),
        inputs_(shared.take<RoundedSlab>(op.weights.size() * slabs_ * tokens)),
        room_(own.take<PackedMatmul::Room>(1)) {}

  void prepare_inputs(Worker& worker) const {
    const Index weights = op_.weights.size();
    for_each_row(worker, tokens_ * weights, [&](Index i) {
      const Index token = i / weights;
      matmul(i % weights, token - token % batch).round_inputs(row(op_.x, token), token % batch);
    });
  }

  const float* multiply(Index weight, const Task& task, float* sums) const {
    return matmul(weight, task.first_token).multiply(task.first, task.count, sums, stride, *room_);
  }
};

template <class Products>
class LinearKernel {
 public:
  LinearKernel(const Linear& op, Index tokens, Carver& shared, Carver& own)
      : op_(op),
        tokens_(tokens),
        products_(op, tokens, shared, own),
        sums_(own.take<float>(products_.batch * products_.stride)),
        up_sums_(op.gated ? own.take<float>(products_.batch * products_.stride) : nullptr) {}

  void run(Worker& worker) const {
    products_.prepare_inputs(worker);
    worker.team.barrier();

    // A task is a part of a thread's share of what is left, so threads of unequal speed finish together.
    const Index outputs = op_.out.width, batch = products_.batch, total = ceil_div(tokens_, batch) * outputs;
    const auto share_from = [&](Index begin) {
      const Index part = (total - begin) * Products::kPercentAtOnce / (100 * worker.team.size);
      const Index share = round_up(greater(Products::kFewestRows, part), Products::kRowUnit);
      return lesser(outputs - begin % outputs, lesser(products_.most_rows, share));
    };
    for (Index task = worker.thread, passed = 0, begin = 0;; task = worker.team.next_task()) {
      for (; passed < task && begin < total; ++passed) begin += share_from(begin);
      if (begin == total) return;
      const Index first_token = begin / outputs * batch;
      compute({first_token, lesser(batch, tokens_ - first_token), begin % outputs, share_from(begin)});
    }
  }

 private:
  void compute(const Task& task) const {
    if (op_.gated) {
      const float* gate = products_.multiply(0, task, sums_);
      return finish(task, gate, products_.multiply(1, task, up_sums_));
    }
    for (Index weight = 0, offset = 0; weight < Index(op_.weights.size()); ++weight) {
      const Index rows = op_.weights[weight].rows;
      Task part = task;
      part.first = greater(task.first, offset) - offset;
      part.count = lesser(task.first + task.count - offset, rows) - part.first;
      if (part.count > 0) {
        const float* sums = products_.multiply(weight, part, sums_);
        part.first += offset;
        finish(part, sums, nullptr);
      }
      offset += rows;
    }
  }

  void finish(const Task& task, const float* sums, const float* up_sums) const {
    constexpr Index kLead = 8;
    const Index first = task.first, count = task.count, stride = products_.stride;
    const Activation activation = op_.activation;
    const float* bias = op_.bias.data ? row(op_.bias, 0) + first : nullptr;
    for (Index t = 0; t < task.tokens; ++t) {
      float* out = row(op_.out, task.first_token + t) + first;
      const float* residual = op_.residual.data ? row(op_.residual, task.first_token + t) + first : nullptr;
      // These short runs, a whole row apart, defeat the hardware's prefetcher.
      for (Index at = 0; at < 4 * count + kCacheLine && t + kLead < task.tokens; at += kCacheLine) {
        prefetch(out, 4 * kLead * op_.out.stride + at);
        if (residual) prefetch(residual, 4 * kLead * op_.residual.stride + at);
      }
      for (Index i = 0; i < count; i += kLanes) {
        const Index left = count - i;
        Vec y = load(sums + t * stride + i, left);
        if (bias) y += load(bias + i, left);
        y = activate(activation, y);
        if (up_sums) {
          Vec up = load(up_sums + t * stride + i, left);
          if (bias) up += load(bias + op_.out.width + i, left);
          y *= up;
        }
        if (residual) y += load(residual + i, left);
        store(out + i, y, left);
      }
    }
  }

  const Linear& op_;
  Index tokens_;
  Products products_;
  float *sums_, *up_sums_;  // [batch][stride]
};

// Calls body(kernel) with the kernel for the way that the weights are stored.
template <class Body>
void with_kernel(const Linear& op, Index rows, Carver& shared, Carver& own, Body body) {
  const DType dtype = op.weights[0].dtype;
  if (dtype == DType::packed) return body(LinearKernel<PackedProducts>(op, rows, shared, own));
  if (op.round_inputs && dtype == DType::bf16) {
    return body(LinearKernel<DenseProducts<RoundedDot, BF16>>(op, rows, shared, own));
  }
  with_type(dtype, [&](auto type) {
    body(LinearKernel<DenseProducts<FloatDot, decltype(type)>>(op, rows, shared, own));
  });
}

inline Scratch scratch(const Linear& op, const Step&, Index rows, int) {
  Carver shared, own;
  with_kernel(op, rows, shared, own, [](const auto&) {});
  return {shared.used, own.used};
}

inline void run(const Linear& op, const Step&, Index rows, Worker& worker) {
  Carver shared{worker.shared}, own{worker.own};
  with_kernel(op, rows, shared, own, [&](const auto& kernel) { kernel.run(worker); });
}

}  // namespace kvpass::KVPASS_VARIANT
