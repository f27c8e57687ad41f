#include "rowwise.h"

#include <algorithm>

#include "bindings.h"
#include "resolver.h"

namespace kvpass {
namespace {

struct RowwiseChecks : Resolver {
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
    for (Operand& source : op.sources) repeatable(source, source.width);
    Index width = 0;
    for (const Read& piece : op.pieces) {
      require(piece.source < Index(op.sources.size()), "a column index is out of range");
      width += piece.run;
    }
    activations(op.out, width);
  }

  void operator()(Pointwise& op) const {
    activations(op.out, op.out.width);
    for (Operand& source : op.sources) repeatable(source, source.width);
    const Index count = op.terms.size();
    require(count > 0 && count <= kMaxTerms, "a formula has no terms, or more than 64");
    for (Index i = 0; i < count; ++i) {
      const Term& term = op.terms[i];
      if (term.function == Function::read) {
        require_within(term.read, op.sources, op.out.width);
      } else if (term.function != Function::number) {
        require(std::min({term.a, term.b, term.c}) >= 0 && std::max({term.a, term.b, term.c}) < i,
                "a term reads one that does not come before it");
      }
    }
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

  void operator()(LookUp& op) const {
    matrix(op.table);
    activations(op.places, op.places.width);
    activations(op.out, op.places.width * op.table.width);
  }

  static void require_within(const Read& read, const Operands& sources, Index width) {
    require(read.source >= 0 && read.source < Index(sources.size()), "a term reads no source");
    require(read.run > 0 && width % read.run == 0, "a run's size does not divide its result");
    const Index end = sources[read.source].width;
    const auto [least, most] = std::minmax({read.start, read.run_stride, read.stride});
    require(least >= 0 && most <= end &&
                read.start + (width / read.run - 1) * read.run_stride + (read.run - 1) * read.stride < end,
            "a column index is out of range");
  }

  static Index runs(const Operand& operand, Index size) {
    require(size > 0 && operand.width % size == 0, "a run's size does not divide its input");
    return operand.width / size;
  }
};

// `columns` are those of the sources side by side. Evenly spaced ones become one piece.
Gather gather_of(const Operand& out, const Operands& sources, const Indices& columns) {
  std::vector<Read> pieces;
  for (Index column : columns) {
    // A column that no source has ends up in the one after the last.
    Index source = column < 0 ? sources.size() : 0;
    for (; source < Index(sources.size()) && column >= sources[source].width; ++source) {
      column -= std::max<Index>(0, sources[source].width);
    }
    column = source < Index(sources.size()) ? column : 0;
    Read* last = pieces.empty() || pieces.back().source != source ? nullptr : &pieces.back();
    if (last && last->run == 1) last->stride = column - last->start;
    if (last && column == last->start + last->run * last->stride) {
      ++last->run;
    } else {
      pieces.push_back({source, column});
    }
  }
  return {out, sources, pieces};
}

void define_pointwise(nb::module_& m) {
  nb::enum_<Function>(m, "Function")
      .value("abs", Function::abs)
      .value("floor", Function::floor)
      .value("sqrt", Function::sqrt)
      .value("exp", Function::exp)
      .value("expm1", Function::expm1)
      .value("log", Function::log)
      .value("log1p", Function::log1p)
      .value("add", Function::add)
      .value("sub", Function::sub)
      .value("mul", Function::mul)
      .value("div", Function::div)
      .value("pow", Function::pow)
      .value("minimum", Function::minimum)
      .value("maximum", Function::maximum)
      .value("lt", Function::lt)
      .value("le", Function::le)
      .value("eq", Function::eq)
      .value("ne", Function::ne)
      .value("where", Function::where);
  nb::class_<Term>(m, "Term")
      .def(nb::init<Function, Index, Index, Index>(), "function"_a, "a"_a, "b"_a = 0, "c"_a = 0)
      .def_static("read",
                  [](Index source, Index start, Index run, Index run_stride, Index stride) {
                    return Term{Function::read, 0, 0, 0, {source, start, run, run_stride, stride}};
                  })
      .def_static("number", [](float number) { return Term{Function::number, 0, 0, 0, {}, number}; })
      .def_static("activate", [](Activation activation, Index a) {
        return Term{Function::activate, a, 0, 0, {}, 0, activation};
      });
  nb::class_<Pointwise>(m, "Pointwise")
      .def(nb::init<O, Operands, std::vector<Term>>(), "out"_a, "sources"_a, "terms"_a);
}

}  // namespace

void resolve(RowwiseOp& op, const Resolver& resolver) { std::visit(RowwiseChecks{resolver}, op); }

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
  nb::class_<Gather>(m, "Gather").def(nb::new_(&gather_of), "out"_a, "sources"_a, "columns"_a);
  define_pointwise(m);
  nb::class_<SelectRows>(m, "SelectRows").def(nb::init<O, O>(), "out"_a, "x"_a);
  nb::class_<Mix>(m, "Mix").def(nb::init<O, O, O>(), "out"_a, "x"_a, "shares"_a);
  nb::class_<Softmax>(m, "Softmax").def(nb::init<O, O, Index>(), "out"_a, "x"_a, "size"_a);
  nb::class_<SumRuns>(m, "SumRuns").def(nb::init<O, O, Index>(), "out"_a, "x"_a, "size"_a);
  nb::class_<TopPlaces>(m, "TopPlaces").def(nb::init<O, O, Index>(), "out"_a, "x"_a, "size"_a);
  nb::class_<LookUp>(m, "LookUp").def(nb::init<O, O, O>(), "out"_a, "table"_a, "places"_a);
  nb::class_<Take>(m, "Take").def(nb::init<O, O, O, Index>(), "out"_a, "x"_a, "places"_a, "size"_a);
}

}  // namespace kvpass
