// The kernels, compiled for one instruction set.
#pragma once

#include <string>

#include "instructions.h"
#include "worker.h"

namespace kvpass {

// `rows` is the number of tokens that the instruction acts on.
struct Variant {
  Scratch (*scratch)(const Instruction&, const Step&, Index rows, int threads);
  void (*run)(const Instruction&, const Step&, Index rows, Worker&);
  // Points the worker's ReadAhead at its first task.
  void (*aim)(const Linear&, Index rows, Worker&);
};

// A variant for this architecture, and the unit of the CPU that it is named after.
struct VariantStatus {
  std::string name, unit;
  std::string base;  // the variant that it extends, if any
  bool has_unit;
  std::string obstacle;  // empty if it can run
  const Variant* kernels;
};

// From the slowest to the fastest.
const std::vector<VariantStatus>& variant_statuses();
// The variants that this CPU can run, fastest first.
std::vector<std::string> supported_variants();
const Variant& find_variant(const std::string& name);

}  // namespace kvpass
