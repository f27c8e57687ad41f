"""The op that stands for attention in a captured graph, until paged attention takes its place."""

import torch
from torch import Tensor

from kvpass.kernels.reference import attend_densely


def causal_attention(
    q: Tensor,  # [..., tokens, heads * key_size], one sequence
    k: Tensor,  # [..., tokens, kv_heads * key_size]
    v: Tensor,  # [..., tokens, kv_heads * value_size]
    kv_heads: int,
    scale: float,
    window: int,
    softcap: float,
    kv_dtype: torch.dtype,
    cache_index: int | None,
) -> Tensor:
    tokens = q.shape[-2]
    keys, values = (x.reshape(tokens, kv_heads, -1).transpose(0, 1).to(kv_dtype) for x in (k, v))
    queries = q.reshape(tokens, -1, keys.shape[-1])
    positions = torch.arange(tokens, device=q.device)
    return attend_densely(queries, keys, values, positions, scale, window, softcap).view(*q.shape[:-1], -1)
