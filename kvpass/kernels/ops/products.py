"""The ops that multiply by weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvpass.kernels.ops.base import Op, Operand
from kvpass.kernels.ops.rowwise import ACTIVATIONS


class Product(Op):
    x: Operand
    weights: list[Operand]  # each [outputs, inputs]; their results lie side by side
    bias: Operand | None = None
    activation: str = "identity"
    gated: bool = False  # the activation of the results' first half multiplies their second
    round_inputs: bool = False  # the model computed this product in 16 bits, so a backend may too

    def _product(self, x: Tensor, weights: list[Tensor], bias: Tensor | None) -> Tensor:
        dtype = weights[0].dtype if self.round_inputs else torch.float32
        y = torch.cat([F.linear(x.to(dtype), weight.to(dtype)) for weight in weights], -1).float()
        y = y if bias is None else y + bias
        if not self.gated:
            return ACTIVATIONS[self.activation](y)
        gate, up = y.chunk(2, -1)
        return ACTIVATIONS[self.activation](gate) * up


class Linear(Product):
    residual: Operand | None = None

    def out_width(self) -> int:
        return sum(weight.shape[0] for weight in self.weights) // (1 + self.gated)

    def reference(self) -> Tensor:
        y = self._product(self.x, self.weights, self.bias)
        return (y if self.residual is None else y + self.residual).to(self.x.dtype)


class GatedLinear(Linear):
    gated: bool = True


class ExpertLinear(Product):
    """Each chosen expert's result, side by side. A choice that is no expert's number yields zeros.

    Its one weight is [experts, outputs, inputs], and its bias [experts * outputs]. `x` has one input for
    all choices, or one for each.
    """

    chosen: Operand  # [tokens, choices]
    experts: int

    def out_width(self) -> int:
        return self.chosen.shape[1] * self.weights[0].shape[1] // (1 + self.gated)

    def reference(self) -> Tensor:
        [stack], chosen = self.weights, self.chosen
        inputs = self.x.unflatten(-1, (-1, stack.shape[2])).expand(-1, chosen.shape[1], -1)
        out = self.x.new_zeros(*chosen.shape, stack.shape[1] // (1 + self.gated))
        for expert in set(chosen.long().flatten().tolist()).intersection(range(self.experts)):
            bias = None if self.bias is None else self.bias.view(self.experts, -1)[expert]
            mine = chosen == expert
            out[mine] = self._product(inputs[mine], [stack[expert]], bias).to(out.dtype)
        return out.flatten(1)
