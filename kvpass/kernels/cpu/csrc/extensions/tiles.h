// AMX: a bf16 model's linears and attention, and packed weights' products for more than a few tokens.
#pragma once

#include "../kernels/tile_attention.h"
#include "../kernels/tile_band.h"
#include "../kernels/tile_linear.h"

namespace kvpass::KVPASS_VARIANT {

using Scope = TileScope;

// Packed weights give the same bits here as in the base variant, so only for them may the tokens decide.
template <class Body>
bool with_products(const Linear& op, Index tokens, Body body) {
  if (op.weights[0].dtype != DType::packed) return may_multiply_bf16(op) && body(TypeOf<TileProducts>{});
  if (!multiplies_bytes(op)) return false;
  for (const Operand& weight : op.weights) {
    if (!TileBand::reads(*weight.packing) || !TileBand::gains(*weight.packing, tokens)) return false;
  }
  return body(TypeOf<PackedProducts<TileBand>>{});
}

template <class Body>
bool with_attention(const Attend& op, Body body) {
  return BlockProducts::can_pair(op) && body(TypeOf<TileAttention>{});
}

}  // namespace kvpass::KVPASS_VARIANT
