#include "products.h"

#include "bindings.h"
#include "resolver.h"

namespace kvpass {
namespace {

struct ProductChecks : Resolver {
  void operator()(Embedding& op) const {
    require_every_token();
    weights(op.table);
    activations(op.out, op.table.width);
    if (op.by_position) {
      require(step_.last_table_row < op.table.rows, "a position is past the position table");
    } else {
      require(step_.last_token_id < op.table.rows, "a token id is outside the vocabulary");
    }
  }

  void operator()(Linear& op) const {
    require(!op.weights.empty(), "a linear needs a weight");
    activations(op.x, op.x.width);
    Index outputs = 0;
    for (Operand& weight : op.weights) {
      weights(weight);
      require(weight.width == op.x.width, "a weight does not match its input");
      require(weight.dtype == op.weights[0].dtype, "the weights of one linear differ in dtype");
      require(!weight.packing || !weight.packing->orders, "only experts may have several orders");
      outputs += weight.rows;
    }
    require(!op.gated || (op.weights.size() == 2 && op.weights[0].rows == op.weights[1].rows),
            "a gated linear needs two weights of one shape");
    activations(op.out, op.gated ? outputs / 2 : outputs);
    if (present(op.bias)) repeatable(op.bias, outputs);
    if (present(op.residual)) activations(op.residual, op.out.width);
  }

  void operator()(ExpertLinear& op) const {
    Linear& linear = op.linear;
    require(linear.weights.size() == 1 && !present(linear.residual),
            "experts have one weight and no residual");
    Operand& stack = linear.weights[0];
    weights(stack);
    activations(op.chosen, op.chosen.width);
    require(op.experts > 0 && op.experts <= kMaxExperts && op.chosen.width <= op.experts,
            "there must be 1 to 65,536 experts, and no more choices than experts");
    const Index choices = op.chosen.width, matrices = op.experts * (linear.gated ? 2 : 1);
    require(stack.rows % matrices == 0, "a weight's rows do not divide among its experts");
    if (const Packing* packing = stack.packing; packing && packing->orders) {
      require(packing->first_row % kPanel == 0 && stack.rows / op.experts % kPanel == 0,
              "experts with orders of their own must start with panels");
    }
    activations(linear.x, linear.x.width == stack.width ? stack.width : choices * stack.width);
    activations(linear.out, choices * (stack.rows / matrices));
    if (present(linear.bias)) repeatable(linear.bias, stack.rows);
  }

  void operator()(RoundWeights& op) const {
    weights(op.matrix);
    require(op.matrix.packing, "only a packed matrix can be rounded into");
    const Packing& form = *op.matrix.packing;
    require(form.rotated && form.group == kRotation && form.offsets == Offsets::none &&
                !(form.step_bits || form.wide || form.powers || form.reordered || form.float_codes ||
                  form.index_bits),
            "only rotated groups with plain scales can be rounded");
    matrix(op.x);
    require(op.x.width == form.columns && op.x.rows >= rows_ && op.matrix.rows >= rows_ &&
                form.first_row % kPanel == 0,
            "the weights do not match whole panels of the matrix");
    activations(op.out, form.padded_columns / form.group);
  }
};

void construct_packing(Packing* self, Index columns, const Indices& levels, Index bits, Index group,
                       Index zero, Index step_bits, Offsets offsets, bool wide, bool rotated, bool reordered,
                       bool powers, bool float_steps, bool float_codes, Index index_bits, Index orders) {
  Packing packing{columns, bits,      group,  zero,        step_bits,   offsets,    wide,
                  rotated, reordered, powers, float_steps, float_codes, index_bits, orders};
  packing.lay_out(levels);
  new (self) Packing(packing);
}

}  // namespace

void resolve(ProductsOp& op, const Resolver& resolver) { std::visit(ProductChecks{resolver}, op); }

void define_products(nb::module_& m) {
  nb::enum_<Offsets>(m, "Offsets")
      .value("none", Offsets::none)
      .value("minimum", Offsets::minimum)
      .value("zero_point", Offsets::zero_point);
  nb::class_<Packing>(m, "Packing")
      .def("__init__", &construct_packing, "columns"_a, "levels"_a, "bits"_a, "group"_a, "zero"_a,
           "step_bits"_a, "offsets"_a, "wide"_a, "rotated"_a, "reordered"_a, "powers"_a, "float_steps"_a,
           "float_codes"_a, "index_bits"_a, "orders"_a);
  nb::class_<Embedding>(m, "Embedding").def(nb::init<O, O, bool>(), "out"_a, "table"_a, "by_position"_a);
  nb::class_<Linear>(m, "Linear")
      .def(nb::init<O, O, Operands, O, O, Activation, bool, bool>(), "out"_a, "x"_a, "weights"_a, "bias"_a,
           "residual"_a, "activation"_a, "gated"_a, "round_inputs"_a);
  nb::class_<ExpertLinear>(m, "ExpertLinear")
      .def(nb::init<Linear, O, Index>(), "linear"_a, "chosen"_a, "experts"_a);
  nb::class_<RoundWeights>(m, "RoundWeights")
      .def(nb::init<O, O, O, bool>(), "out"_a, "matrix"_a, "x"_a, "is_quick"_a);
}

}  // namespace kvpass
