// Compiled once for each instruction set, with all the kernels. KVPASS_VARIANT names the namespace, which
// keeps the linker from merging one variant's code into another's, and KVPASS_SIMD names the vector layer.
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

// Calls body(TypeOf<what multiplies>{}), for each kind of op that has products.
template <class Body>
void with_multiplier(const Linear& op, Body body) {
  const DType dtype = op.weights[0].dtype;
  if (dtype == DType::packed) return body(TypeOf<PackedProducts<VectorBand>>{});
  with_type(dtype, [&](auto type) { body(TypeOf<DenseProducts<FloatDot, decltype(type)>>{}); });
}

template <class Body>
void with_multiplier(const ExpertLinear& op, Body body) {
  with_multiplier(op.linear, body);
}

template <class Body>
void with_multiplier(const Attend&, Body body) {
  body(TypeOf<VectorAttention>{});
}

template <class Op>
constexpr bool kHasProducts =
    std::is_same_v<Op, Linear> || std::is_same_v<Op, ExpertLinear> || std::is_same_v<Op, Attend>;

template <class Op>
Scratch scratch_of(const Op& op, const Step& step, Index rows, int threads) {
  if constexpr (kHasProducts<Op>) {
    Scratch needed;
    with_multiplier(
        op, [&](auto type) { needed = scratch<typename decltype(type)::Type>(op, step, rows, threads); });
    return needed;
  } else {
    return scratch(op, step, rows, threads);
  }
}

template <class Op>
void run_one(const Op& op, const Step& step, Index rows, Worker& worker) {
  if constexpr (kHasProducts<Op>) {
    with_multiplier(op, [&](auto type) { run<typename decltype(type)::Type>(op, step, rows, worker); });
  } else {
    run(op, step, rows, worker);
  }
}

Scratch scratch_of_any(const Instruction& instruction, const Step& step, Index rows, int threads) {
  return std::visit([&](const auto& op) { return scratch_of(op, step, rows, threads); }, instruction);
}

void run_any(const Instruction& instruction, const Step& step, Index rows, Worker& worker) {
  std::visit([&](const auto& op) { run_one(op, step, rows, worker); }, instruction);
}

void aim_any(const Linear& op, Index rows, Worker& worker) {
  with_multiplier(op, [&](auto type) { aim<typename decltype(type)::Type>(op, rows, worker); });
}

}  // namespace

extern const Variant variant = {scratch_of_any, run_any, aim_any};

}  // namespace kvpass::KVPASS_VARIANT
