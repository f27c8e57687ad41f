// Compiled once for each variant that adds a unit to another, KVPASS_BASE. It has only the products that the
// unit computes, and leaves every other instruction to the base. See variant.cpp for the other macros.
//
// KVPASS_EXTENSION defines with_products() and with_attention(). They return body(TypeOf<what multiplies>{}),
// or false for what the base should run. A thread runs an instruction here within a Scope.
#include "variant.h"

#include KVPASS_SIMD
#include KVPASS_EXTENSION
#include "kernels/attention.h"
#include "kernels/expert_linear.h"

namespace kvpass::KVPASS_BASE {
extern const Variant variant;
}

namespace kvpass::KVPASS_VARIANT {
namespace {

const Variant& base = KVPASS_BASE::variant;

// Calls body(TypeOf<what multiplies>{}, op) if the instruction is for this variant.
template <class Body>
bool if_own(const Instruction& instruction, Index rows, Body body) {
  const auto on = [&](const auto* op) { return [&, op](auto type) { return body(type, *op), true; }; };
  const auto* product = std::get_if<ProductsOp>(&instruction);
  if (const auto* op = std::get_if<Linear>(product)) return with_products(*op, rows, on(op));
  if (const auto* op = std::get_if<Attend>(std::get_if<AttentionOp>(&instruction)))
    return with_attention(*op, on(op));
  const auto* op = std::get_if<ExpertLinear>(product);
  return op && with_products(op->linear, ceil_div(rows * op->chosen.width, op->experts), on(op));
}

Scratch scratch_of_any(const Instruction& instruction, const Step& step, Index rows, int threads) {
  Scratch needed;
  const bool is_own = if_own(instruction, rows, [&](auto type, const auto& op) {
    needed = scratch<typename decltype(type)::Type>(op, step, rows, threads);
  });
  return is_own ? needed : base.scratch(instruction, step, rows, threads);
}

void run_any(const Instruction& instruction, const Step& step, Index rows, Worker& worker) {
  const bool is_own = if_own(instruction, rows, [&](auto type, const auto& op) {
    [[maybe_unused]] Scope scope;
    run<typename decltype(type)::Type>(op, step, rows, worker);
  });
  if (!is_own) base.run(instruction, step, rows, worker);
}

void aim_any(const Linear& op, Index rows, Worker& worker) {
  const bool is_own = with_products(
      op, rows, [&](auto type) { return aim<typename decltype(type)::Type>(op, rows, worker), true; });
  if (!is_own) base.aim(op, rows, worker);
}

}  // namespace

extern const Variant variant = {scratch_of_any, run_any, aim_any};

}  // namespace kvpass::KVPASS_VARIANT
