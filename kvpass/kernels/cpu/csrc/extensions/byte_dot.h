// Dot products of bytes: packed weights' products, to the bit as the base variant gives them.
#pragma once

#include "../kernels/reordered_products.h"

namespace kvpass::KVPASS_VARIANT {

struct Scope {};

template <class Body>
bool with_products(const Linear& op, Index, Body body) {
  if (has_orders(op)) return body(TypeOf<ReorderedProducts>{});
  return multiplies_bytes(op) && body(TypeOf<PackedProducts<VectorBand>>{});
}

template <class Body>
bool with_attention(const Attend&, Body) {
  return false;
}

}  // namespace kvpass::KVPASS_VARIANT
