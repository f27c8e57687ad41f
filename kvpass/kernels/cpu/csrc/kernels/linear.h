// A linear layer: shares out the weights' rows, and applies bias, activation, gate and residual to
// the sums while they are still in the cache.
#pragma once

#include "activations.h"
#include "matmul.h"

namespace kvpass::KVPASS_VARIANT {

// Reading weights in place beats repacking them for a handful of tokens, and for up to kFewTokens
// while their inputs fit in the L2 cache.
constexpr Index kHandful = 16, kFewTokens = 64, kCachedInputBytes = 384 << 10;
// Outputs in a task. For few tokens, long tasks are what streams at the memory's full speed.
constexpr Index kFewestRows = 48, kStreamedRows = 1024;

template <class Dot>
class LinearKernel {
 public:
  LinearKernel(const Linear& op, Index tokens, Carver& shared, Carver& own)
      : op_(op),
        matmul_{op.x.width, tokens},
        few_(tokens <= kHandful ||
             (tokens <= kFewTokens && tokens * matmul_.steps * Index(sizeof(Register)) <= kCachedInputBytes)),
        most_rows_(few_ ? kStreamedRows : Matmul<Dot>::kPanelRows) {
    matmul_.inputs = shared.take<Register>(tokens * matmul_.steps);
    sums_ = own.take<float>(tokens * most_rows_);
    up_sums_ = op.gated ? own.take<float>(tokens * most_rows_) : nullptr;
    if (few_) {
      totals_ = own.take<Quad>(tokens);
    } else {
      panel_ = own.take<Register>(most_rows_ * matmul_.slab_steps);
    }
  }

  template <class W>
  void run(Worker& worker) const {
    for_each_task(worker, matmul_.tiles,
                  [&](Index tile) { matmul_.pack_inputs(op_.x, tile * matmul_.tile_size); });
    worker.team.barrier();

    // Tasks shrink towards the end, so that threads of unequal speed still finish together.
    const Index outputs = op_.out.width;
    const auto share_from = [&](Index begin) {
      const Index share = greater(kFewestRows, (outputs - begin) / (2 * worker.team.size));
      return lesser(outputs - begin, lesser(most_rows_, round_up(share, kTileRows)));
    };
    for (Index task = worker.thread, passed = 0, begin = 0;; task = worker.team.next_task()) {
      for (; passed < task && begin < outputs; ++passed) begin += share_from(begin);
      if (begin == outputs) return;
      compute<W>(begin, begin + share_from(begin));
    }
  }

 private:
  using Register = typename Dot::Register;

  template <class W>
  void compute(Index begin, Index end) const {
    if (op_.gated) {
      multiply<W>(op_.weights[0], begin, end - begin, sums_);
      multiply<W>(op_.weights[1], begin, end - begin, up_sums_);
      return finish(begin, end - begin);
    }
    Index offset = 0;
    for (const Operand& weight : op_.weights) {
      const Index first = greater(begin, offset), count = lesser(end, offset + weight.rows) - first;
      if (count > 0) {
        multiply<W>(weight, first - offset, count, sums_);
        finish(first, count);
      }
      offset += weight.rows;
    }
  }

  template <class W>
  void multiply(const Operand& weight, Index first, Index count, float* sums) const {
    if (few_) {
      matmul_.template few_tokens<W>(weight, first, count, sums, most_rows_, totals_);
    } else {
      matmul_.template many_tokens<W>(weight, first, count, sums, most_rows_, panel_);
    }
  }

  void finish(Index first, Index count) const {
    constexpr Index kLead = 8;
    const float* bias = op_.bias.data ? row(op_.bias, 0) + first : nullptr;
    for (Index token = 0; token < matmul_.tokens; ++token) {
      // These short runs, a whole row apart, defeat the hardware's prefetcher.
      for (Index at = 0; at < 4 * count + kCacheLine && token + kLead < matmul_.tokens; at += kCacheLine) {
        prefetch(row(op_.out, token + kLead) + first, at);
        if (op_.residual.data) prefetch(row(op_.residual, token + kLead) + first, at);
      }
      for (Index i = 0; i < count; i += kLanes) {
        const Index left = count - i;
        Vec y = load(sums_ + token * most_rows_ + i, left);
        if (bias) y += load(bias + i, left);
        y = activate(op_.activation, y);
        if (op_.gated) {
          Vec up = load(up_sums_ + token * most_rows_ + i, left);
          if (bias) up += load(bias + op_.out.width + i, left);
          y *= up;
        }
        if (op_.residual.data) y += load(row(op_.residual, token) + first + i, left);
        store(row(op_.out, token) + first + i, y, left);
      }
    }
  }

  const Linear& op_;
  Matmul<Dot> matmul_;
  bool few_;
  Index most_rows_;
  float *sums_, *up_sums_;  // [tokens][most_rows_]
  Quad* totals_ = nullptr;
  Register* panel_ = nullptr;
};

// Calls body(Dot{}, W{}) with the way to multiply and the weights' stored type.
template <class Body>
void with_dot(const Linear& op, Body body) {
  const DType dtype = op.weights[0].dtype;
  if (op.round_inputs && dtype == DType::bf16) return body(RoundedDot{}, BF16{});
  with_type(dtype, [&](auto type) { body(FloatDot{}, type); });
}

inline Scratch scratch(const Linear& op, const Step&, Index rows, int) {
  Carver shared, own;
  with_dot(op, [&](auto dot, auto) { LinearKernel<decltype(dot)>(op, rows, shared, own); });
  return {shared.used, own.used};
}

inline void run(const Linear& op, const Step&, Index rows, Worker& worker) {
  Carver shared{worker.shared}, own{worker.own};
  with_dot(op, [&](auto dot, auto type) {
    LinearKernel<decltype(dot)>(op, rows, shared, own).template run<decltype(type)>(worker);
  });
}

}  // namespace kvpass::KVPASS_VARIANT
