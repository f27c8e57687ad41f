// What the executor runs. Each family of ops compiles alone: its checks and bindings in ops/, and its
// kernels, once for each instruction set, in kernels/.
#pragma once

#include "ops/attention.h"
#include "ops/products.h"
#include "ops/recurrent.h"
#include "ops/rowwise.h"

namespace kvpass {

using Instruction = std::variant<ProductsOp, RowwiseOp, AttentionOp, RecurrentOp>;

class Resolver;
void resolve(ProductsOp& op, const Resolver& resolver);
void resolve(RowwiseOp& op, const Resolver& resolver);
void resolve(AttentionOp& op, const Resolver& resolver);
void resolve(RecurrentOp& op, const Resolver& resolver);

}  // namespace kvpass
