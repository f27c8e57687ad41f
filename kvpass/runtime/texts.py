"""What is done with whole texts that will not grow: scoring them, warming them, and reading their KV."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from kvpass.errors import OutOfRoom
from kvpass.kernels.plan import Plan
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.engine import Engine
from kvpass.runtime.longrope import request_for
from kvpass.runtime.request import Request
from kvpass.system.sizes import format_size


class AllLogits:
    """[texts, count, vocabulary], after the last tokens of texts of one length, once they have run."""

    def __init__(self, texts: Sequence[list[int]], count: int, dtype: torch.dtype) -> None:
        self._texts, self._dtype = texts, dtype
        self._shape, self._first = (len(texts), count), len(texts[0]) - count
        self.tensor: Tensor = torch.empty(0)

    def requests(self, plan: Plan) -> list[Request]:
        fields: dict[str, Any] = {"shared_tokens": 0, "logits_from": self._first}
        return [
            request_for(plan, text, on_logits=functools.partial(self._write, row), **fields)
            for row, text in enumerate(self._texts)
        ]

    def _write(self, row: int, position: int, logits: Tensor) -> None:
        if not self.tensor.numel():
            with torch.inference_mode(False):  # as the caller may write to them
                self.tensor = logits.new_empty(*self._shape, logits.shape[-1], dtype=self._dtype)
        self.tensor[row, position - self._first :][: len(logits)] = logits


def score(engine: Engine, tokens: list[int]) -> Tensor:
    """The logits after every token, with the bits that decoding would give one by one. Nothing is cached."""
    logits = AllLogits([tokens], len(tokens), torch.float32)
    with engine.serving(requests := logits.requests(engine.decoder.plan)):
        engine.run(requests)
    return logits.tensor[0]


def warm(engine: Engine, tokens: list[int], salt: str | None, pin: bool) -> None:
    request = request_for(engine.decoder.plan, tokens, salt=salt)
    with engine.serving([request]), with_kv(engine, request) as cache:
        if entries := cache.release(request):
            entries[-1].warmed = True
        if pin and entries and cache.recurrent and entries[-1] not in cache.recurrent.checkpoints.of:
            state = format_size(cache.storage.state_bytes)
            raise OutOfRoom(
                f"A pin needs room for two recurrent states of {state} beside its KV, but cache_memory is "
                f"{format_size(cache.budget.limit())}. Raise cache_memory, or unpin other prompts."
            )
        if pin:
            cache.pins.add(request, entries)


@contextmanager
def with_kv(engine: Engine, request: Request) -> Iterator[PrefixCache]:
    """The cache, while it has the KV of all the request's tokens. What is missing is computed first."""
    while True:
        with engine.exclusive() as cache:
            cache.keep_draft(request)
            if not request.pending:
                yield cache
                return
        engine.run([request])
