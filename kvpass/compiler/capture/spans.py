"""A few tokens from anywhere in a text. A cache that only claims the earlier ones makes any place cheap."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel

from kvpass.compiler.capture.tape import Tape
from kvpass.upstream.transformers_private import CACHE_ARGUMENT
from kvpass.weights.model_tensors import configs_of


@dataclass(frozen=True)
class Span:
    tokens: int
    past: int = 0  # the columns before them
    pads: int = 0  # the first columns, which are masked
    reads_past: bool = False  # attention gets a key for each column, and not only for the tokens

    def positions(self, device: torch.device | str) -> Tensor:  # [1, tokens]
        return (torch.arange(self.tokens, device=device)[None] + self.past - self.pads).clamp(min=0)

    def arguments(self, model: PreTrainedModel) -> dict[str, Any]:
        """For a forward pass, besides the ids and their positions."""
        given: dict[str, Any] = {"use_cache": bool(self.past)}
        if self.reads_past:
            columns = torch.arange(self.past + self.tokens, device=model.device)[None]
            given["attention_mask"] = (columns >= self.pads).long()
        if self.past:
            given[CACHE_ARGUMENT] = _ClaimingCache(self, model.config.get_text_config(decoder=True))
        return given


Trace = Callable[[Span], Tape]
# What a model's code raises for a span that it does not take, such as one past the end of a table.
SPAN_ERRORS = (IndexError, RuntimeError, ValueError, AssertionError)


def likely_limits(model: PreTrainedModel, least: int, most: int) -> list[int]:
    """The lengths at which the model's tables may end, from the longest down."""
    numbers = {value for config in configs_of(model) for value in vars(config).values() if type(value) is int}
    return [most, *sorted((number for number in numbers if least < number < most), reverse=True)]


class _ClaimingCache(DynamicCache):
    """Keeps nothing. Where the past is read, one token's key and value stand for all, and take no memory."""

    def __init__(self, span: Span, config: PreTrainedConfig) -> None:
        super().__init__(config=config)
        self._span, self._shown = span, span.past * span.reads_past
        self._updated: set[int] = set()

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self._updated.add(layer_idx)
        return tuple(x.expand(-1, -1, self._shown + 1, -1) if self._shown else x for x in (keys, values))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._span.past + self._span.tokens * (layer_idx in self._updated)

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return self._shown

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._shown + query_length, 0
