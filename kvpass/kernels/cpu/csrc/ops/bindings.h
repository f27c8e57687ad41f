// Each family of ops makes its own structs known to Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include "../operand.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace kvpass {

using Indices = std::vector<Index>;
using Operands = std::vector<Operand>;
using O = Operand;

void define_products(nb::module_& m);
void define_rowwise(nb::module_& m);
void define_attention(nb::module_& m);
void define_recurrent(nb::module_& m);

}  // namespace kvpass
