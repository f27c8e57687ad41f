// Shapes and indices are checked in this folder alone: kernels trust only what has passed here.
#pragma once

#include "../require.h"
#include "../step.h"
#include "../var.h"

namespace kvpass {

// These keep scratch sizes far from overflow.
constexpr Index kMaxHeads = 1 << 12, kMaxHeadSize = 1 << 12, kMaxExperts = 1 << 16;

// Points operands into their variables. It throws std::invalid_argument if running an instruction on
// `rows` tokens of this step would touch memory outside them.
class Resolver {
 public:
  Resolver(const std::vector<Var>& variables, const Step& step, Index rows)
      : variables_(variables), step_(step), rows_(rows) {}

 protected:
  static bool present(const Operand& operand) { return operand.var >= 0; }

  static void require_below(const std::vector<Index>& indices, Index end) {
    for (Index index : indices) require(index >= 0 && index < end, "a column index is out of range");
  }

  void require_every_token() const {
    require(rows_ == Index(step_.token_ids.size()), "this instruction acts on every token of a step");
  }

  const Var& var_of(const Operand& operand) const {
    require(present(operand) && operand.var < Index(variables_.size()) && variables_[operand.var].data,
            "an operand's var is not bound");
    return variables_[operand.var];
  }

  void weights(Operand& operand) const {
    const Var& var = var_of(operand);
    operand.packing = nullptr;
    if (var.dtype != DType::packed) return matrix(operand);
    require(operand.offset == 0 && operand.width == var.columns, "a packed matrix is read in whole rows");
    operand.data = var.data;
    operand.dtype = var.dtype;
    operand.rows = var.rows;
    operand.packing = &var.packing;
  }

  void matrix(Operand& operand, bool of_bytes = false) const {
    const Var& var = var_of(operand);
    require(var.dtype != DType::packed, "only weights and tables may be packed");
    require(operand.offset >= 0 && operand.width > 0 && operand.width <= var.columns &&
                operand.offset <= var.columns - operand.width,
            "an operand's columns lie outside its var");
    require((var.dtype == DType::u8) == of_bytes, "codes and sealed blocks, and nothing else, must be bytes");
    const Index element = of_bytes ? 1 : var.dtype == DType::f32 ? 4 : 2;
    operand.data = static_cast<char*>(var.data) + operand.offset * element;
    operand.dtype = var.dtype;
    operand.rows = var.rows;
    operand.stride = var.stride;
  }

  void floats(Operand& operand, Index width) const {
    matrix(operand);
    require(operand.dtype == DType::f32, "activations must be fp32");
    require(operand.width == width, "an operand has the wrong width");
  }

  void activations(Operand& operand, Index width) const {
    floats(operand, width);
    require(operand.rows >= rows_, "a buffer has too few rows");
  }

  // A row for each token, or one row for all.
  void repeatable(Operand& operand, Index width) const {
    floats(operand, width);
    if (operand.rows == 1) operand.stride = 0;
    require(operand.rows == 1 || operand.rows >= rows_, "a buffer has too few rows");
  }

  const std::vector<Var>& variables_;
  const Step& step_;
  Index rows_;
};

}  // namespace kvpass
