"""Reads a layer's window from its mask function, at positions that no short trace could show."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from kvpass.errors import Unsupported

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # batch, head, query, key -> visible

_FAR = 1 << 20
_LOOK_AHEAD = 8


def window_of(mask: MaskFunction, local_size: int | None, device: torch.device) -> int:
    """How many keys a query reads, its own included, or 0 for all. Refuses any other pattern."""
    far = max(_FAR, 2 * (local_size or 0)) + 1
    zero = torch.zeros((), dtype=torch.long, device=device)
    keys = torch.arange(far + 1 + _LOOK_AHEAD, dtype=torch.int32, device=device)

    @functools.cache
    def visible(query: int) -> Tensor:
        near = keys[: query + _LOOK_AHEAD]
        try:
            return mask(zero, zero, zero + query, near).expand(near.shape)
        except IndexError as error:
            raise Unsupported("its attention mask reads a value for each token") from error

    seen_from_far = int(visible(far).count_nonzero())
    window = 0 if seen_from_far > far else seen_from_far
    # Two neighbours at each distance, as a chunked mask equals some window for any one query.
    for query in (0, 1, 2, window, window + 1, 4098, 4099, far, far + 1):
        seen, first = visible(query), max(0, query + 1 - window) if window else 0
        if seen[query + 1 :].any():
            raise Unsupported("its attention is not causal")
        if seen[:first].count_nonzero() or seen[first:].count_nonzero() != query + 1 - first:
            raise Unsupported("its attention mask is neither causal nor a sliding window")
    return window
