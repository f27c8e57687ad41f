// The kernels of ops/products.h. Compiled as variant.cpp is.
#include KVPASS_SIMD
#include "embedding.h"
#include "expert_linear.h"
#include "float8_products.h"
#include "linear.h"
#include "reordered_products.h"
#include "round_weights.h"

namespace kvpass::KVPASS_VARIANT {
namespace {

// Calls body(TypeOf<what multiplies>{}), for each kind of op that has products.
template <class Body>
void with_multiplier(const Linear& op, Body body) {
  const DType dtype = op.weights[0].dtype;
  if (multiplies_bytes(op)) return body(TypeOf<PackedProducts<VectorBand>>{});
  if (has_orders(op)) return body(TypeOf<ReorderedProducts>{});
  if (dtype == DType::packed) return body(TypeOf<Float8Products<FloatDot>>{});
  body(TypeOf<DenseProducts<FloatDot>>{});
}

template <class Body>
void with_multiplier(const ExpertLinear& op, Body body) {
  with_multiplier(op.linear, body);
}

template <class Op>
constexpr bool kMultiplies = std::is_same_v<Op, const Linear&> || std::is_same_v<Op, const ExpertLinear&>;

}  // namespace

Scratch scratch_of(const ProductsOp& any, const Step& step, Index rows, int threads) {
  const auto of = [&](const auto& op) {
    Scratch needed;
    if constexpr (kMultiplies<decltype(op)>) {
      with_multiplier(
          op, [&](auto type) { needed = scratch<typename decltype(type)::Type>(op, step, rows, threads); });
    } else {
      needed = scratch(op, step, rows, threads);
    }
    return needed;
  };
  return std::visit(of, any);
}

void run_one(const ProductsOp& any, const Step& step, Index rows, Worker& worker) {
  const auto on = [&](const auto& op) {
    if constexpr (kMultiplies<decltype(op)>) {
      with_multiplier(op, [&](auto type) { run<typename decltype(type)::Type>(op, step, rows, worker); });
    } else {
      run(op, step, rows, worker);
    }
  };
  std::visit(on, any);
}

void aim_any(const Linear& op, Index rows, Worker& worker) {
  with_multiplier(op, [&](auto type) { aim<typename decltype(type)::Type>(op, rows, worker); });
}

}  // namespace kvpass::KVPASS_VARIANT
