// The kernels of ops/rowwise.h. Compiled as variant.cpp is.
#include KVPASS_SIMD
#include "pointwise.h"
#include "routing.h"
#include "rowwise.h"

namespace kvpass::KVPASS_VARIANT {

Scratch scratch_of(const RowwiseOp& any, const Step& step, Index rows, int threads) {
  return std::visit([&](const auto& op) { return scratch(op, step, rows, threads); }, any);
}

void run_one(const RowwiseOp& any, const Step& step, Index rows, Worker& worker) {
  std::visit([&](const auto& op) { run(op, step, rows, worker); }, any);
}

}  // namespace kvpass::KVPASS_VARIANT
