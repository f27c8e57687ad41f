// Dot products of bf16 values: a bf16 model's linears, and its attention where the CPU multiplies pairs.
#pragma once

#include "../kernels/block_products.h"
#include "../kernels/float8_products.h"

namespace kvpass::KVPASS_VARIANT {

struct Scope {};

template <class Body>
bool with_products(const Linear& op, Index, Body body) {
  bool all_float8 = true;
  for (const Operand& weight : op.weights) all_float8 &= has_float_codes(weight);
  if (all_float8 && op.round_inputs) return body(TypeOf<Float8Products<RoundedDot>>{});
  return may_multiply_bf16(op) && body(TypeOf<DenseProducts<RoundedDot>>{});
}

template <class Body>
bool with_attention([[maybe_unused]] const Attend& op, [[maybe_unused]] Body body) {
  if constexpr (kMultipliesPairs<RoundedDot>)
    return BlockProducts::can_pair(op) && body(TypeOf<VectorAttention>{});
  return false;
}

}  // namespace kvpass::KVPASS_VARIANT
