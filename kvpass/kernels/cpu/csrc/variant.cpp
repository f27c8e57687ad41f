// Compiled once for each instruction set. KVPASS_VARIANT names the namespace, which keeps the
// linker from merging one variant's code into another's, and KVPASS_SIMD names the vector layer.
#include "variant.h"

#include KVPASS_SIMD
#include "kernels/attention.h"
#include "kernels/embedding.h"
#include "kernels/expert_linear.h"
#include "kernels/linear.h"
#include "kernels/round_weights.h"
#include "kernels/routing.h"
#include "kernels/rowwise.h"
#include "kernels/seal_kv.h"
#include "kernels/store_kv.h"

namespace kvpass::KVPASS_VARIANT {
namespace {

Scratch scratch_of_any(const Instruction& instruction, const Step& step, Index rows, int threads) {
  return std::visit([&](const auto& op) { return scratch(op, step, rows, threads); }, instruction);
}

void run_any(const Instruction& instruction, const Step& step, Index rows, Worker& worker) {
  std::visit([&](const auto& op) { run(op, step, rows, worker); }, instruction);
}

}  // namespace

extern const Variant variant = {scratch_of_any, run_any, aim};

}  // namespace kvpass::KVPASS_VARIANT
