#include "recurrent.h"

#include "bindings.h"
#include "resolver.h"

namespace kvpass {
namespace {

struct RecurrentChecks : Resolver {
  void operator()(CausalConv& op) const {
    const Index width = layer(op.state, op.out);
    require(op.state.heads == 1, "a convolution's state has one head");
    activations(op.x, width);
    floats(op.weight, width);
    require(op.weight.rows == op.state.rows, "a convolution needs a weight for each row of its state");
    if (present(op.bias)) repeatable(op.bias, width);
  }

  void operator()(DeltaRule& op) const {
    const LayerState& state = op.state;
    activations(op.v, layer(op.state, op.out));
    shared_by_heads(op.k, state);
    activations(op.q, op.k.width);
    activations(op.gate, op.gate.width == state.heads ? state.heads : state.heads * state.rows);
    activations(op.beta, state.heads);
  }

  void operator()(SelectiveScan& op) const {
    const Index width = layer(op.state, op.out);
    activations(op.x, width);
    shared_by_heads(op.b, op.state);
    activations(op.c, op.b.width);
    floats(op.a, op.a.width == op.state.heads ? op.state.heads : width);
    require(op.a.rows == 1 ? op.a.width == op.state.heads || op.state.rows == 1
                           : op.a.width == width && op.a.rows == op.state.rows,
            "a scan needs a rate for each head, or for each element");
    activations(op.dt, op.a.width);
    if (present(op.skip)) repeatable(op.skip, width);
  }

  void operator()(StoreRows& op) const {
    require_every_token();
    Index width = 0;
    for (Operand& source : op.sources) {
      activations(source, source.width);
      width += source.width;
    }
    floats(op.log, width);
    require(step_.last_log < op.log.rows, "a block lies outside the log");
  }

  // Returns the result's width.
  Index layer(LayerState& state, Operand& out) const {
    require_every_token();
    require(state.heads > 0 && state.heads <= kMaxHeads && state.rows > 0 && state.rows <= kMaxHeadSize &&
                state.columns > 0 && state.columns <= kMaxSize,
            "a state must have 1 to 4096 heads, and 1 to 4096 rows in each");
    floats(state.blocks, state.heads * state.rows * state.columns);
    require(step_.visits_every_row, "a token is never visited");
    require(step_.last_state < state.blocks.rows, "a state lies outside the pool");
    activations(out, state.heads * state.columns);
    return out.width;
  }

  void shared_by_heads(Operand& operand, const LayerState& state) const {
    activations(operand, operand.width);
    require(operand.width % state.rows == 0 && state.heads % (operand.width / state.rows) == 0,
            "the heads do not divide among the keys");
  }
};

}  // namespace

void resolve(RecurrentOp& op, const Resolver& resolver) { std::visit(RecurrentChecks{resolver}, op); }

void define_recurrent(nb::module_& m) {
  using S = LayerState;
  nb::class_<S>(m, "LayerState").def(nb::init<O, Index, Index, Index>());
  nb::class_<CausalConv>(m, "CausalConv").def(nb::init<O, O, O, O, S, Activation>());
  nb::class_<DeltaRule>(m, "DeltaRule").def(nb::init<O, O, O, O, O, O, S>());
  nb::class_<SelectiveScan>(m, "SelectiveScan").def(nb::init<O, O, O, O, O, O, O, S>());
  nb::class_<StoreRows>(m, "StoreRows").def(nb::init<Operands, O>());
}

}  // namespace kvpass
