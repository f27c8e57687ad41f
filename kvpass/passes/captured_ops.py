"""Ops that only a captured graph has. The passes leave none of them in a plan."""

import torch
from torch import Tensor

from kvpass.kernels.ops import Op, Operand
from kvpass.kernels.ops.attention import Scoring, with_values


class CausalAttention(Op):
    """Stands for attention until paged attention takes its place."""

    q: Operand  # [..., tokens, heads * key_size], one sequence
    k: Operand  # [..., tokens, kv_heads * key_size]
    v: Operand  # [..., tokens, kv_heads * value_size]
    kv_heads: int
    scale: float
    window: int
    softcap: float
    kv_dtype: torch.dtype
    cache_index: int | None
    chunked: bool = False
    slopes: Operand | None = None  # a constant with a value for each head, of any shape, as are the sinks
    sinks: Operand | None = None
    value_q: Operand | None = None  # as in `Attend`
    longest: int = 0  # if not 0, the model computes this only for texts of up to so many tokens
    indexed: bool = False  # in longer ones, an indexer selects the keys

    def out_width(self) -> int:
        return self.q.shape[-1] * self.v.shape[-1] // self.k.shape[-1]

    def reference(self) -> Tensor:
        tokens = self.q.shape[-2]
        k, v = (
            x.reshape(tokens, self.kv_heads, -1).transpose(0, 1).to(self.kv_dtype) for x in (self.k, self.v)
        )
        q, positions = self.q.reshape(tokens, -1, k.shape[-1]), torch.arange(tokens, device=k.device)
        if self.value_q is not None:
            q, k = with_values(q, self.value_q.reshape(tokens, -1)), torch.cat([k, v], -1)
        scoring = Scoring(*(getattr(self, name) for name in Scoring._fields))
        return scoring.attend(q, k, v, positions).view(*self.q.shape[:-1], -1)


class Embedded(Op):
    """Marks the value that `inputs_embeds` would take the place of."""

    x: Operand

    def reference(self) -> Tensor:
        return self.x.clone()
