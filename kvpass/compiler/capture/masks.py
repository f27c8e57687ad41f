"""Reads a layer's window from its mask function, at positions that no short trace could show."""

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

    def visible(query: int) -> tuple[Tensor, Tensor]:
        keys = torch.arange(query + _LOOK_AHEAD, device=device)
        try:
            return keys, mask(zero, zero, zero + query, keys).expand(keys.shape)
        except IndexError as error:
            raise Unsupported("its attention mask reads a value for each token") from error

    seen_from_far = int(visible(far)[1].count_nonzero())
    window = 0 if seen_from_far > far else seen_from_far
    # Two neighbours at each distance, as a chunked mask equals some window for any one query.
    for query in (0, 1, 2, window, window + 1, 4098, 4099, far, far + 1):
        keys, seen = visible(query)
        if seen[query + 1 :].any():
            raise Unsupported("its attention is not causal")
        if not torch.equal(seen, (keys <= query) & (keys > query - (window or query + 1))):
            raise Unsupported("its attention mask is neither causal nor a sliding window")
    return window
