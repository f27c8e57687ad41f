"""One token's attention on a cache that the caller keeps, as `torch.compile`'s graphs do.

Such keys and values are [tokens * kv_heads * length, size]: each of the step's tokens is a sequence's.
"""

import torch
from torch import Tensor

from kvpass.kernels.ops.attention import masked_attention
from kvpass.kernels.ops.base import Op, Operand


class AppendRow(Op):
    """Each head's rows in `past`, and then its part of `x`."""

    x: Operand  # [tokens, kv_heads * size]
    past: Operand

    def out_width(self) -> int:
        return self.past.shape[1]

    def reference(self) -> Tensor:
        new = self.x.reshape(-1, 1, self.out_width()).to(self.past.dtype)
        return torch.cat([self.past.unflatten(0, (len(new), -1)), new], 1).flatten(0, 1)


class WriteRow(Op):
    """Writes each head's part of `x` to its row of this number."""

    x: Operand
    cache: Operand
    place: Operand  # [1, 1]

    def reference(self) -> None:
        new = self.x.reshape(-1, self.cache.shape[1])
        self.cache.unflatten(0, (len(new), -1))[:, int(self.place)] = new.to(self.cache.dtype)


class DenseAttend(Op):
    q: Operand  # [tokens, heads * key_size]
    k: Operand
    v: Operand
    kv_heads: int
    scale: float
    bias: Operand | None = None  # [length, 1] or [tokens * length, 1], added to the scores

    def out_width(self) -> int:
        return self.q.shape[1] // self.k.shape[1] * self.v.shape[1]

    def reference(self) -> Tensor:
        k, v = (x.float().unflatten(0, (len(self.q), self.kv_heads, -1)) for x in (self.k, self.v))
        bias = None if self.bias is None else self.bias.view(-1, 1, 1, k.shape[2])
        q = self.q.unflatten(1, (-1, 1, k.shape[3]))
        return masked_attention(q, k, v, bias, False, self.scale).flatten(1)
