"""Reads a layer's window from its mask function, at positions that no short trace could show."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kvpass.errors import Unsupported

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # batch, head, query, key -> visible

_FAR = 1 << 20
_LOOK_AHEAD = 8


class Window(NamedTuple):
    size: int  # how many keys a query reads at most, its own included, or 0 for all
    chunked: bool = False

    def first_key(self, query: int) -> int:
        if self.chunked:
            return query - query % self.size
        return max(0, query + 1 - self.size) if self.size else 0


class Fills(TorchFunctionMode):
    """Notes the tensors that a model fills with one value, as it would for a text of any length."""

    def __init__(self) -> None:
        super().__init__()
        self._made: list[tuple[Tensor, Any]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is torch.full and len(args) == 2:
            self._made.append((result, args[1]))
        return result

    def has(self, tensor: Tensor) -> bool:
        return any(made is tensor and bool((made == value).all()) for made, value in self._made)


def window_of(mask: MaskFunction, local_size: int | None, device: torch.device, fills: Fills) -> Window:
    """Refuses any other pattern."""
    far = max(_FAR, 2 * (local_size or 0)) + 1
    zero = torch.zeros((), dtype=torch.long, device=device)
    keys = torch.arange(far + 1 + _LOOK_AHEAD, dtype=torch.int32, device=device)

    @functools.cache
    def visible(query: int) -> Tensor:
        near = keys[: query + _LOOK_AHEAD]
        try:
            with _AnyLength(fills):
                seen = mask(zero, zero, zero + query, near).expand(near.shape)
        except IndexError as error:
            raise Unsupported("its attention mask reads a value for each token") from error
        if seen[query + 1 :].any():
            raise Unsupported("its attention is not causal")
        return seen

    def shows(window: Window, query: int) -> bool:
        seen, first = visible(query), window.first_key(query)
        return not seen[:first].count_nonzero() and int(seen[first:].count_nonzero()) == query + 1 - first

    seen_from_far = int(visible(far).count_nonzero())
    candidates = [Window(0 if seen_from_far > far else seen_from_far)]
    for window in candidates + ([Window(local_size, chunked=True)] if local_size else []):
        # Two neighbours at each distance, as a chunked mask equals some window for any one query.
        queries = 0, 1, 2, max(0, window.size - 1), window.size, window.size + 1, 4098, 4099, far, far + 1
        if all(shows(window, query) for query in queries):
            return window
    raise Unsupported("its attention mask is neither causal, nor a sliding window, nor chunks")


class _AnyLength(TorchFunctionMode):
    """Lets a filled tensor be read at any place. One says which image each token is of, even with none."""

    def __init__(self, fills: Fills) -> None:
        super().__init__()
        self._fills = fills

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__ and isinstance(args[1], tuple) and self._fills.has(args[0]):
            args = args[0], tuple(part * 0 if _is_places(part) else part for part in args[1])
        return function(*args, **(kwargs or {}))


def _is_places(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
