// Compiled once for each instruction set, as are the files in kernels/. KVPASS_VARIANT names the namespace,
// which keeps the linker from merging one variant's code into another's, and KVPASS_SIMD the vector layer.
#include "variant.h"

namespace kvpass::KVPASS_VARIANT {

Scratch scratch_of(const ProductsOp&, const Step&, Index rows, int threads);
Scratch scratch_of(const RowwiseOp&, const Step&, Index rows, int threads);
Scratch scratch_of(const AttentionOp&, const Step&, Index rows, int threads);
Scratch scratch_of(const RecurrentOp&, const Step&, Index rows, int threads);
void run_one(const ProductsOp&, const Step&, Index rows, Worker&);
void run_one(const RowwiseOp&, const Step&, Index rows, Worker&);
void run_one(const AttentionOp&, const Step&, Index rows, Worker&);
void run_one(const RecurrentOp&, const Step&, Index rows, Worker&);
void aim_any(const Linear&, Index rows, Worker&);

namespace {

Scratch scratch_of_any(const Instruction& instruction, const Step& step, Index rows, int threads) {
  return std::visit([&](const auto& op) { return scratch_of(op, step, rows, threads); }, instruction);
}

void run_any(const Instruction& instruction, const Step& step, Index rows, Worker& worker) {
  std::visit([&](const auto& op) { run_one(op, step, rows, worker); }, instruction);
}

}  // namespace

extern const Variant variant = {scratch_of_any, run_any, aim_any};

}  // namespace kvpass::KVPASS_VARIANT
