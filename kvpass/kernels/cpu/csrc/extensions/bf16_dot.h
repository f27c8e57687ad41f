// Dot products of bf16 values: a bf16 model's linears, and its attention where the CPU multiplies pairs.
#pragma once

#include "../kernels/block_products.h"
#include "../kernels/linear.h"

namespace kvpass::KVPASS_VARIANT {

struct Scope {};

template <class Body>
bool with_products(const Linear& op, Index, Body body) {
  return may_multiply_bf16(op) && body(TypeOf<DenseProducts<RoundedDot, BF16>>{});
}

template <class Body>
bool with_attention([[maybe_unused]] const Attend& op, [[maybe_unused]] Body body) {
  if constexpr (kMultipliesPairs<RoundedDot>)
    return BlockProducts::can_pair(op) && body(TypeOf<VectorAttention>{});
  return false;
}

}  // namespace kvpass::KVPASS_VARIANT
