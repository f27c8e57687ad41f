from typing import NamedTuple

import torch
from torch import Tensor


class Queries(NamedTuple):
    """Of one layer, and how it scores keys with them."""

    rotated: Tensor  # [tokens, heads, size]
    scale: float
    window: int

    def grouped(self, kv_heads: int) -> Tensor:
        """[tokens, kv_heads, group, size], scaled."""
        return self.rotated.unflatten(1, (kv_heads, -1)) * self.scale

    def shares_of(self, keys: Tensor) -> Tensor:  # [kv_heads, length, size]
        """Their attention as [kv_heads, group, tokens, length], if they are those of the last positions."""
        scores = torch.einsum("thgd,hsd->hgts", self.grouped(len(keys)).to(keys.device), keys.float())
        places = torch.arange(keys.shape[1], device=keys.device)
        ages = places[-len(self.rotated) :, None] - places
        is_hidden = (ages < 0) | (ages >= (self.window or len(places)))
        return scores.masked_fill_(is_hidden, -torch.inf).softmax(-1)
