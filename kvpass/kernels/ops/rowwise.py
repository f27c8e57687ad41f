"""The ops that do little for each value."""

import operator
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from kvpass.kernels.ops.base import Op, Operand

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": F.relu,
    "relu_squared": lambda x: F.relu(x).square(),
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
OPERATIONS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


class Embedding(Op):
    table: Operand
    indices: Operand  # [tokens, 1]. A program takes the name of the step's list: token_ids or table_rows.

    def out_width(self) -> int:
        return self.table.shape[1]

    def reference(self) -> Tensor:
        return F.embedding(self.indices, self.table).flatten(1).float()


class Norm(Op):
    """RMS norm of each run of `size` columns, or layer norm if centred."""

    acts_on_runs = True
    x: Operand
    size: int
    eps: float
    centred: bool
    weight: Operand | None = None
    bias: Operand | None = None

    def reference(self) -> Tensor:
        y = self.x.float().unflatten(-1, (-1, self.size))
        if self.centred:
            y = y - y.mean(-1, keepdim=True)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + self.eps)
        y = y if self.weight is None else y * self.weight
        return (y if self.bias is None else y + self.bias).flatten(-2).to(self.x.dtype)


class Activate(Op):
    x: Operand
    activation: str

    def reference(self) -> Tensor:
        return ACTIVATIONS[self.activation](self.x)


class Arithmetic(Op):
    x: Operand  # either side may be one row for all tokens
    y: Operand
    operation: str

    def reference(self) -> Tensor:
        return OPERATIONS[self.operation](self.x, self.y)


class Narrow(Op):
    """A run of columns. Backends read it in place."""

    x: Operand
    start: int
    width: int

    def out_width(self) -> int:
        return self.width

    def reference(self) -> Tensor:
        return self.x[:, self.start : self.start + self.width]


class Gather(Op):
    sources: list[Operand]  # each may be one row for all tokens
    columns: list[int]  # of the sources laid side by side

    def out_width(self) -> int:
        return len(self.columns)

    def reference(self) -> Tensor:
        tokens = max(map(len, self.sources))
        return torch.cat([source.expand(tokens, -1) for source in self.sources], 1)[:, self.columns]


class SelectRows(Op):
    x: Operand
    step: Operand = None

    def reference(self) -> Tensor:
        return self.x[self.step.wanted]
