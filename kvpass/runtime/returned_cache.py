"""Fills the transformers cache that `return_dict_in_generate` returns."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import Cache

from kvpass.runtime.engine import Engine
from kvpass.runtime.request import Request


def fill_cache(
    cache: Cache, engine: Engine, requests: Sequence[Request], mask: Tensor | None, length: int
) -> None:
    """Copies each request's KV into the columns of its tokens. Masked columns are zero."""
    device = engine.decoder.backend.device
    is_token = torch.ones(len(requests), length, dtype=torch.bool, device=device)
    if mask is not None:
        is_token[:, : mask.shape[1]] = mask.to(device) > 0

    def spread(rows: Sequence[Tensor]) -> Tensor:  # each [kv_heads, tokens, size]
        tokens = torch.cat(tuple(rows), dim=1).transpose(0, 1)
        dense = tokens.new_zeros(*is_token.shape, *tokens.shape[1:])
        dense[is_token] = tokens
        return dense.transpose(1, 2)

    for layer in range(len(engine.decoder.plan.layers)):
        keys, values = zip(*(engine.read_kv(request, layer) for request in requests), strict=True)
        cache.update(spread(keys), spread(values), layer)
