from typing import NamedTuple

import torch
from torch import Tensor

from kvpass.kernels.ops.attention import Scoring


class Queries(NamedTuple):
    """Of one layer, and how it scores keys with them."""

    rotated: Tensor  # [tokens, heads, size]
    scoring: Scoring

    def grouped(self, kv_heads: int) -> Tensor:
        """[tokens, kv_heads, group, size], scaled."""
        return self.rotated.unflatten(1, (kv_heads, -1)) * self.scoring.scale

    def keys_among(self, keys: Tensor, values: Tensor) -> Tensor:
        """What they are multiplied by. In latent attention that has the values too."""
        return keys if self.rotated.shape[-1] == keys.shape[-1] else torch.cat([keys, values.to(keys)], -1)

    def shares_of(self, keys: Tensor) -> Tensor:  # [kv_heads, length, size]
        """Their attention as [kv_heads, group, tokens, length], if they are those of the last positions."""
        positions = torch.arange(keys.shape[1], device=keys.device)[-len(self.rotated) :]
        scaled = self.rotated.to(keys.device) * self.scoring.scale
        return self.scoring._replace(scale=1.0, softcap=0.0).weights(scaled, keys, positions)
