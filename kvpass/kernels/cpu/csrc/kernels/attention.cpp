// The kernels of ops/attention.h. Compiled as variant.cpp is.
#include KVPASS_SIMD
#include "attention.h"
#include "dense_attention.h"
#include "float_products.h"
#include "seal_kv.h"
#include "store_kv.h"

namespace kvpass::KVPASS_VARIANT {

Scratch scratch_of(const AttentionOp& any, const Step& step, Index rows, int threads) {
  const auto of = [&](const auto& op) {
    Scratch needed;
    if constexpr (std::is_same_v<decltype(op), const Attend&>) {
      needed = scratch<VectorAttention>(op, step, rows, threads);
    } else {
      needed = scratch(op, step, rows, threads);
    }
    return needed;
  };
  return std::visit(of, any);
}

void run_one(const AttentionOp& any, const Step& step, Index rows, Worker& worker) {
  const auto on = [&](const auto& op) {
    if constexpr (std::is_same_v<decltype(op), const Attend&>) {
      run<VectorAttention>(op, step, rows, worker);
    } else {
      run(op, step, rows, worker);
    }
  };
  std::visit(on, any);
}

}  // namespace kvpass::KVPASS_VARIANT
