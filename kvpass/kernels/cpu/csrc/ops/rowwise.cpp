#include "rowwise.h"

#include "bindings.h"
#include "resolver.h"

namespace kvpass {
namespace {

constexpr Index kMaxExperts = 1 << 16;

struct Checks : Resolver {
  void operator()(Norm& op) const {
    activations(op.x, op.x.width);
    activations(op.out, op.x.width);
    require(op.size > 0 && op.x.width % op.size == 0, "a norm's size does not divide its input");
    if (present(op.weight)) repeatable(op.weight, op.size);
    if (present(op.bias)) repeatable(op.bias, op.size);
  }

  void operator()(Activate& op) const {
    activations(op.x, op.x.width);
    activations(op.out, op.x.width);
  }

  void operator()(Arithmetic& op) const {
    activations(op.out, op.out.width);
    repeatable(op.x, op.out.width);
    repeatable(op.y, op.out.width);
  }

  void operator()(Gather& op) const {
    Index width = 0;
    for (Operand& source : op.sources) {
      repeatable(source, source.width);
      width += source.width;
    }
    activations(op.out, op.columns.size());
    require_below(op.columns, width);
  }

  void operator()(SelectRows& op) const {
    require(rows_ == Index(step_.wanted.size()), "selecting rows yields the wanted rows");
    activations(op.out, op.x.width);
    floats(op.x, op.x.width);
    require(op.x.rows >= Index(step_.token_ids.size()), "a buffer has too few rows");
  }

  void operator()(Mix& op) const {
    activations(op.out, op.out.width);
    activations(op.shares, op.shares.width);
    activations(op.x, op.x.width);
    require(runs(op.x, op.out.width) == op.shares.width, "a mix needs a share for each run");
  }

  void operator()(Softmax& op) const {
    activations(op.x, op.x.width);
    activations(op.out, runs(op.x, op.size) * op.size);
  }

  void operator()(SumRuns& op) const {
    activations(op.x, op.x.width);
    activations(op.out, runs(op.x, op.size));
  }

  void operator()(TopPlaces& op) const {
    activations(op.x, op.x.width);
    activations(op.out, op.out.width);
    require(op.size <= kMaxExperts && op.out.width % runs(op.x, op.size) == 0 && op.out.width <= op.x.width,
            "a run has fewer values than are wanted of it, or more than 65,536");
  }

  void operator()(Take& op) const {
    repeatable(op.x, op.x.width);
    activations(op.places, op.places.width);
    activations(op.out, op.places.width);
    require(op.out.width % runs(op.x, op.size) == 0, "the places do not divide among the runs");
  }

  static Index runs(const Operand& operand, Index size) {
    require(size > 0 && operand.width % size == 0, "a run's size does not divide its input");
    return operand.width / size;
  }
};

}  // namespace

void resolve(RowwiseOp& op, const Resolver& resolver) { std::visit(Checks{resolver}, op); }

void define_rowwise(nb::module_& m) {
  nb::enum_<Operation>(m, "Operation")
      .value("add", Operation::add)
      .value("sub", Operation::sub)
      .value("mul", Operation::mul)
      .value("div", Operation::div);
  nb::class_<Norm>(m, "Norm").def(nb::init<O, O, O, O, Index, float, bool>(), "out"_a, "x"_a, "weight"_a,
                                  "bias"_a, "size"_a, "eps"_a, "centred"_a);
  nb::class_<Activate>(m, "Activate").def(nb::init<O, O, Activation>(), "out"_a, "x"_a, "activation"_a);
  nb::class_<Arithmetic>(m, "Arithmetic")
      .def(nb::init<O, O, O, Operation>(), "out"_a, "x"_a, "y"_a, "operation"_a);
  nb::class_<Gather>(m, "Gather").def(nb::init<O, Operands, Indices>(), "out"_a, "sources"_a, "columns"_a);
  nb::class_<SelectRows>(m, "SelectRows").def(nb::init<O, O>(), "out"_a, "x"_a);
  nb::class_<Mix>(m, "Mix").def(nb::init<O, O, O>(), "out"_a, "x"_a, "shares"_a);
  nb::class_<Softmax>(m, "Softmax").def(nb::init<O, O, Index>(), "out"_a, "x"_a, "size"_a);
  nb::class_<SumRuns>(m, "SumRuns").def(nb::init<O, O, Index>(), "out"_a, "x"_a, "size"_a);
  nb::class_<TopPlaces>(m, "TopPlaces").def(nb::init<O, O, Index>(), "out"_a, "x"_a, "size"_a);
  nb::class_<Take>(m, "Take").def(nb::init<O, O, O, Index>(), "out"_a, "x"_a, "places"_a, "size"_a);
}

}  // namespace kvpass
