"""Different prompts on each rank of a launched job."""

import json
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from kvpass.errors import KVPassError
from kvpass.runtime.parallel.balance import partition
from kvpass.runtime.parallel.process_group import launched_ranks

AnyPrompt = TypeVar("AnyPrompt")
_LOG = logging.getLogger("kvpass")


def split_prompts(prompts: Sequence[Any], ranks: int) -> list[list[int]]:
    """For each rank, the indices of its prompts: texts, chats or token ids.

    Those with a common beginning stay together, unless that leaves one rank with much more work.
    """
    if type(ranks) is not int or ranks < 1:
        raise KVPassError(f"ranks={ranks!r} is not a number of processes. Give a whole number from 1.")
    return partition(_as_texts(prompts), ranks)


def map_prompts(
    function: Callable[[list[AnyPrompt]], Sequence[Any]], prompts: Sequence[AnyPrompt]
) -> list[Any]:
    """Calls `function` with this rank's prompts, if it has any, and returns all results in input order.

    Every rank calls this with all the prompts. A result is made of texts, numbers, tensors, lists, tuples
    and dicts. If `function` raises on one rank, this does on all.
    """
    ranks = launched_ranks()
    with ranks.together("sharing prompts"):
        shares = partition(texts := _as_texts(prompts), ranks.count)
        if not ranks.agree("sharing prompts", texts):
            raise KVPassError("The ranks have different prompts. Give each of them the whole list.")
        listed = list(prompts)
        own = [listed[index] for index in shares[ranks.rank]]
        try:
            encoded = _encoded(function(own) if own else [], len(own))
        except Exception as error:
            if ranks.count > 1:
                _LOG.error("Rank %d has failed with %r, and waits for the others.", ranks.rank, error)
            raise
        gathered = ranks.exchange("gathering results", np.frombuffer(encoded, np.int64).tolist())
    results: dict[int, Any] = {}
    for share, words in zip(shares, gathered, strict=True):
        results.update(zip(share, json.loads(np.array(words).tobytes(), object_hook=_from_json), strict=True))
    return [results[index] for index in range(len(prompts))]


def _as_texts(prompts: Any) -> list[str]:
    if isinstance(prompts, str | Mapping) or not hasattr(prompts, "__getitem__"):
        raise KVPassError(f"prompts must be a list of prompts, but is a {type(prompts).__name__}.")
    return [_as_text(prompt, index) for index, prompt in enumerate(prompts)]


def _as_text(prompt: Any, index: int) -> str:
    """A text that begins like another's where the prompts do."""
    items = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(items, str):
        return items
    if isinstance(items, list | tuple) and all(type(item) is int for item in items):
        return "".join(chr(token % sys.maxunicode) for token in items)
    if isinstance(items, list | tuple) and all(isinstance(item, Mapping) for item in items):
        return "".join(f"{message.get('role')}{message.get('content')}" for message in items)
    raise KVPassError(
        f"Prompt {index} is a {type(prompt).__name__}. Give a text, a list of chat messages, or token ids."
    )


def _encoded(results: Any, count: int) -> bytes:
    """Whole 64-bit words."""
    if isinstance(results, str | Mapping) or not hasattr(results, "__len__") or len(results) != count:
        raise KVPassError(f"The function got {count} prompts, and has to return a list of as many results.")
    text = json.dumps([_as_json(result) for result in results])
    return text.encode() + b" " * (-len(text) % 8)


def _as_json(value: Any) -> Any:
    """Each JSON object stands for a type that JSON lacks."""
    if isinstance(value, Tensor):
        return {"tensor": [str(value.dtype).removeprefix("torch."), value.shape, value.flatten().tolist()]}
    if isinstance(value, np.ndarray | np.generic):
        return _as_json(value.tolist())
    if isinstance(value, Mapping):
        return {"dict": [_as_json(list(item)) for item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_as_json(item) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    if value is None or isinstance(value, str | int | float):
        return value
    raise KVPassError(
        f"A result cannot be sent to the other ranks, for a value of the type {type(value).__name__}. "
        "Return texts, numbers or tensors, or lists, tuples and dicts of them."
    )


def _from_json(tagged: dict[str, Any]) -> Any:
    [(kind, contents)] = tagged.items()
    if kind != "tensor":
        return dict(contents) if kind == "dict" else tuple(contents)
    dtype, shape, values = contents
    return torch.tensor(values, dtype=getattr(torch, dtype), device="cpu").view(shape)
