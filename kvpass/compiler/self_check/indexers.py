"""Sparse attention reads the keys that an indexer selects. In a short enough text those are all the keys.

Capture takes that length to be the number of places for selected keys. No text of a check is so long, so the
model's function that selects is called here by itself, for the last token of such a text.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvpass.compiler.capture.rebinding import rebind
from kvpass.compiler.capture.recording import plain_forward
from kvpass.errors import Unsupported
from kvpass.weights.model_tensors import replicate

# Each model file has its own copy. They take scores, and the number of tokens before and after each column.
_SELECTORS = ("select_indexer_tokens", "select_compression_indices")


@torch.no_grad()
def check_selects_all(model: PreTrainedModel, length: int) -> None:
    replica, outcomes = replicate(model), []

    def probed(
        select: Callable[..., Tensor], scores: Tensor, attention_mask: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        keys = torch.arange(length + 1, device=scores.device)
        chosen = select(keys[None, None, 1:].float(), keys[None], *args, **kwargs)
        outcomes.append(bool(torch.isin(keys[:-1], chosen).all()))
        return select(scores, attention_mask, *args, **kwargs)

    files = {inspect.getmodule(type(module)) for module in replica.modules()}
    own = {name: getattr(file, name) for file in files for name in _SELECTORS if hasattr(file, name)}
    rebind(replica, own, {name: functools.partial(probed, select) for name, select in own.items()})
    ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
    plain_forward(replica, ids, torch.arange(2, device=model.device)[None], use_cache=False)
    if not outcomes or not all(outcomes):
        raise Unsupported("its attention reads only the keys that an indexer selects")
