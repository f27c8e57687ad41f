// A linear layer: shares out the weights' rows, and applies bias, activation, gate and residual to
// the sums while they are still in the cache.
#pragma once

#include "activations.h"
#include "matmul.h"
#include "packed_matmul.h"

namespace kvpass::KVPASS_VARIANT {

// Outputs in a task. For few tokens, long tasks are what streams at the memory's full speed.
constexpr Index kStreamedRows = 1024;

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
  static constexpr Index kFewestRows = 48, kRowUnit = kTileRows;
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

  // Returns the sums of `count` rows of one weight, as [token][stride] within `sums`.
  const float* multiply(Index weight, Index first, Index count, float* sums) const {
    if (few_) {
      matmul_.template few_tokens<W>(op_.weights[weight], first, count, sums, stride, totals_);
    } else {
      matmul_.template many_tokens<W>(op_.weights[weight], first, count, sums, stride, panel_);
    }
    return sums;
  }
};

// Each weight has its own format and its own factors for the inputs, so each gets them rounded anew.
class PackedProducts {
  static constexpr Index kStreamedTokens = 16;

  const Linear& op_;
  Index tokens_, slabs_;
  RoundedSlab* inputs_;  // [weight][slab][token]
  PackedMatmul::Room* room_;

  PackedMatmul matmul(Index weight) const {
    return {op_.weights[weight], tokens_, inputs_ + weight * slabs_ * tokens_};
  }

 public:
  static constexpr Index kFewestRows = kBand, kRowUnit = kBand;
  const Index most_rows = tokens_ <= kStreamedTokens ? kStreamedRows : kBand;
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
    for_each_row(worker, tokens_ * weights,
                 [&](Index i) { matmul(i % weights).round_inputs(row(op_.x, i / weights), i / weights); });
  }

  const float* multiply(Index weight, Index first, Index count, float* sums) const {
    return matmul(weight).multiply(first, count, sums, stride, *room_);
  }
};

template <class Products>
class LinearKernel {
 public:
  LinearKernel(const Linear& op, Index tokens, Carver& shared, Carver& own)
      : op_(op),
        tokens_(tokens),
        products_(op, tokens, shared, own),
        sums_(own.take<float>(tokens * products_.stride)),
        up_sums_(op.gated ? own.take<float>(tokens * products_.stride) : nullptr) {}

  void run(Worker& worker) const {
    products_.prepare_inputs(worker);
    worker.team.barrier();

    // Tasks shrink towards the end, so that threads of unequal speed still finish together.
    const Index outputs = op_.out.width;
    const auto share_from = [&](Index begin) {
      const Index share = greater(Products::kFewestRows, (outputs - begin) / (2 * worker.team.size));
      return lesser(outputs - begin, lesser(products_.most_rows, round_up(share, Products::kRowUnit)));
    };
    for (Index task = worker.thread, passed = 0, begin = 0;; task = worker.team.next_task()) {
      for (; passed < task && begin < outputs; ++passed) begin += share_from(begin);
      if (begin == outputs) return;
      compute(begin, begin + share_from(begin));
    }
  }

 private:
  void compute(Index begin, Index end) const {
    if (op_.gated) {
      const float* gate = products_.multiply(0, begin, end - begin, sums_);
      return finish(begin, end - begin, gate, products_.multiply(1, begin, end - begin, up_sums_));
    }
    for (Index weight = 0, offset = 0; weight < Index(op_.weights.size()); ++weight) {
      const Index rows = op_.weights[weight].rows;
      const Index first = greater(begin, offset), count = lesser(end, offset + rows) - first;
      if (count > 0) finish(first, count, products_.multiply(weight, first - offset, count, sums_), nullptr);
      offset += rows;
    }
  }

  void finish(Index first, Index count, const float* sums, const float* up_sums) const {
    constexpr Index kLead = 8;
    const float* bias = op_.bias.data ? row(op_.bias, 0) + first : nullptr;
    for (Index token = 0; token < tokens_; ++token) {
      // These short runs, a whole row apart, defeat the hardware's prefetcher.
      for (Index at = 0; at < 4 * count + kCacheLine && token + kLead < tokens_; at += kCacheLine) {
        prefetch(row(op_.out, token + kLead) + first, at);
        if (op_.residual.data) prefetch(row(op_.residual, token + kLead) + first, at);
      }
      for (Index i = 0; i < count; i += kLanes) {
        const Index left = count - i;
        Vec y = load(sums + token * products_.stride + i, left);
        if (bias) y += load(bias + i, left);
        y = activate(op_.activation, y);
        if (up_sums) {
          Vec up = load(up_sums + token * products_.stride + i, left);
          if (bias) up += load(bias + op_.out.width + i, left);
          y *= up;
        }
        if (op_.residual.data) y += load(row(op_.residual, token) + first + i, left);
        store(row(op_.out, token) + first + i, y, left);
      }
    }
  }

  const Linear& op_;
  Index tokens_;
  Products products_;
  float *sums_, *up_sums_;  // [tokens][stride]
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
