// Products with a stack of experts whose matrices each take their inputs in an order of their own.
// An expert has one order, or two with neighbouring numbers, as for its gate and its up.
#pragma once

#include "linear.h"

namespace kvpass::KVPASS_VARIANT {

inline bool has_orders(const Linear& op) { return op.weights[0].packing && op.weights[0].packing->orders; }

class ReorderedProducts : public PackedProducts<VectorBand> {
  using Matmul = PackedMatmul<VectorBand>;

  const Linear& op_;
  const Operand& stack_;
  Index tokens_, slabs_;
  RoundedSlab* inputs_;  // [the last bit of the order's number][slab][token]
  BandRoom* room_;

  Index order_at(Index row) const { return order_of(stack_, stack_.packing->first_row + row); }
  Matmul matmul(Index order) const { return {stack_, tokens_, inputs_ + order % 2 * slabs_ * tokens_}; }

 public:
  ReorderedProducts(const Linear& op, Index tokens, Carver& shared, Carver& own)
      : PackedProducts(op, tokens, shared, own),
        op_(op),
        stack_(op.weights[0]),
        tokens_(tokens),
        slabs_(Matmul::slabs_of(stack_.width)),
        inputs_(shared.take<RoundedSlab>(2 * slabs_ * tokens)),
        room_(own.take<BandRoom>(1)) {}

  [[gnu::noinline]] void prepare(Index token, const Group& group) const {
    const float* x = group.in(op_.x, stack_.width, token);
    const Index first = order_at(group.first_row);
    const Index last = order_at(group.first_row + group.outputs * (1 + op_.gated) - 1);
    matmul(first).round_inputs(x, token, first);
    if (last != first) matmul(last).round_inputs(x, token, last);
  }

  // The stack's experts and their parts start with panels.
  const float* multiply(Index, const Task& task, float* sums) const {
    const Index end = task.first + task.count, top = task.first / kPanel * kPanel;
    for (Index first = top, last = top; first < end; first = last) {
      while (last < end && order_at(last) == order_at(first)) last += kPanel;
      matmul(order_at(first)).multiply(first, lesser(last, end) - first, sums + first - top, stride, *room_);
    }
    return sums + task.first - top;
  }
};

}  // namespace kvpass::KVPASS_VARIANT
