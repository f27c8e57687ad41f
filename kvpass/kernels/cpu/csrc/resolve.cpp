#include "resolve.h"

#include "require.h"
#include "sealed_format.h"

namespace kvpass {
namespace {

// Limits on heads and head sizes keep scratch sizes far from overflow.
constexpr Index kMaxHeads = 1 << 12;
constexpr Index kMaxHeadSize = 1 << 12;
constexpr Index kMaxExperts = 1 << 16;

class Resolver {
 public:
  Resolver(const std::vector<Var>& variables, const Step& step, Index rows)
      : variables_(variables), step_(step), rows_(rows) {}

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
    activations(linear.x, linear.x.width == stack.width ? stack.width : choices * stack.width);
    activations(linear.out, choices * (stack.rows / matrices));
    if (present(linear.bias)) repeatable(linear.bias, stack.rows);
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

  void operator()(RoundWeights& op) const {
    const Packing& packing = op.packing;
    require(packing.rotated && packing.group <= kRotation, "only small rotated groups can be rounded");
    activations(op.x, packing.padded_columns);
    activations(op.out, packing.padded_columns / packing.group);
    matrix(op.codes, true);
    require(op.codes.width == op.x.width && op.codes.rows >= rows_, "the codes do not match the weights");
  }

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

  void operator()(StoreKV& op) const {
    layer(op.kv);
    activations(op.k, op.kv.kv_heads * op.kv.key_size);
    activations(op.v, op.kv.kv_heads * op.kv.value_size);
    rotary(op.rotary, op.kv.key_size);
  }

  void operator()(SealKV& op) const {
    require(op.kv.bits != 0, "sealing needs sealed blocks");
    layer(op.kv);
  }

  void operator()(Attend& op) const {
    layer(op.kv);
    require(op.heads > 0 && op.heads <= kMaxHeads && op.heads % op.kv.kv_heads == 0,
            "the heads are no multiple of the KV heads, or more than 4096");
    require(op.window >= 0 && op.window <= kMaxSize, "a window is out of range");
    activations(op.q, op.heads * op.kv.key_size);
    activations(op.out, op.heads * op.kv.value_size);
    rotary(op.rotary, op.kv.key_size);
    if (present(op.bias)) {
      repeatable(op.bias, op.bias.width);
      require(step_.last_position < op.bias.width, "the mask is shorter than the keys");
    }
  }

 private:
  static bool present(const Operand& operand) { return operand.var >= 0; }

  static Index runs(const Operand& operand, Index size) {
    require(size > 0 && operand.width % size == 0, "a run's size does not divide its input");
    return operand.width / size;
  }

  static void require_below(const std::vector<Index>& indices, Index end) {
    for (Index index : indices) require(index >= 0 && index < end, "a column index is out of range");
  }

  static bool is_in_runs(const std::vector<Index>& columns) {
    for (std::size_t j = 0; j < columns.size(); ++j) {
      if (j % 16 && columns[j] != columns[j - 1] + 1) return false;
    }
    return columns.size() % 16 == 0;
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

  void rotary(Rotary& rotary, Index size) const {
    if (!present(rotary.cos)) return;
    activations(rotary.cos, size);
    activations(rotary.sin, size);
    require(Index(rotary.first.size()) == size && Index(rotary.second.size()) == size,
            "a rotation does not match the head size");
    // They never change, and this is a large part of a small model's checks.
    if (rotary.is_in_runs) return;
    require_below(rotary.first, size);
    require_below(rotary.second, size);
    rotary.is_in_runs = is_in_runs(rotary.first) && is_in_runs(rotary.second);
  }

  void layer(LayerKV& kv) const {
    require_every_token();
    require(kv.kv_heads > 0 && kv.kv_heads <= kMaxHeads && kv.key_size > 0 && kv.key_size <= kMaxHeadSize &&
                kv.value_size > 0 && kv.value_size <= kMaxHeadSize,
            "head counts and sizes must lie between 1 and 4096");
    matrix(kv.keys);
    matrix(kv.values);
    require(kv.keys.dtype == kv.values.dtype, "keys and values differ in dtype");
    require(kv.keys.width == kv.kv_heads * kv.key_size * kBlockSize &&
                kv.values.width == kv.kv_heads * kv.value_size * kBlockSize,
            "the pool's blocks have the wrong size");
    require(kv.group >= 0 && kv.group < Index(step_.groups.size()), "a layer's group has no block tables");
    const GroupExtent& group = step_.groups[kv.group];
    require(group.covers_positions, "a position has no block");
    require(group.last_block < kv.keys.rows && group.last_block < kv.values.rows,
            "a block lies outside the pool");
    if (kv.bits != 0) sealed_blocks(kv);
  }

  void sealed_blocks(LayerKV& kv) const {
    require((kv.bits >= 2 && kv.bits <= 4) || kv.bits == 8, "sealed blocks have 2, 3, 4 or 8 bits");
    matrix(kv.sealed, true);
    require(kv.sealed.width == kv.kv_heads * SealedFormat(kv.bits, kv.key_size, kv.value_size).record_bytes,
            "the pool's sealed blocks have the wrong size");
    require((reinterpret_cast<std::uintptr_t>(kv.sealed.data) | kv.sealed.stride) % 2 == 0,
            "sealed blocks must lie at even addresses");
    require(step_.sealed_blocks.size() == step_.blocks.size(),
            "each sequence needs a table of sealed blocks");
    require(step_.groups[kv.group].last_sealed_block < kv.sealed.rows,
            "a sealed block lies outside the pool");
  }

  const std::vector<Var>& variables_;
  const Step& step_;
  Index rows_;
};

}  // namespace

Var packed_var(const Var& bytes, Packing packing, Index first_row, Index rows) {
  require(bytes.data && bytes.dtype == DType::u8 && (bytes.rows == 1 || bytes.stride == bytes.columns),
          "a packed matrix must be contiguous bytes");
  require(reinterpret_cast<std::uintptr_t>(bytes.data) % 4 == 0, "a packed matrix must be aligned");
  require(first_row >= 0 && first_row <= kMaxSize && rows > 0 && rows <= kMaxSize - first_row,
          "a packed matrix has no such rows");
  const Index panels = (first_row + rows + kPanel - 1) / kPanel;
  require(packing.panels_at + panels * packing.panel_bytes <= bytes.rows * bytes.columns,
          "a packed matrix has too few bytes for its shape");
  packing.first_row = first_row;
  return {bytes.data, DType::packed, rows, packing.columns, 0, packing};
}

void resolve(Instruction& instruction, const std::vector<Var>& variables, const Step& step, Index rows) {
  std::visit(Resolver(variables, step, rows), instruction);
}

}  // namespace kvpass
