// An instruction names its operands by var. Before every run they are checked against the bound tensors,
// which fills in the pointers that the kernels read.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "packing.h"

namespace kvpass {

// Positions in one block of the KV pool.
constexpr Index kBlockSize = 64;

enum class DType { f32, bf16, f16, u8, packed };
enum class Activation { identity, relu, relu_squared, silu, gelu, gelu_tanh, quick_gelu, sigmoid, tanh };

// Columns [offset, offset + width) of the matrix in a var. A negative var is an absent operand.
struct Operand {
  Index var = -1;
  Index offset = 0;
  Index width = 0;

  void* data = nullptr;
  DType dtype = DType::f32;
  Index rows = 0;
  Index stride = 0;  // in elements; 0 where one row serves every token
  const Packing* packing = nullptr;
};

}  // namespace kvpass
