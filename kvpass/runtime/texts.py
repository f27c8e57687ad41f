"""What is done with whole texts that will not grow: warming them, and reading their KV."""

from collections.abc import Iterator
from contextlib import contextmanager

from kvpass.errors import OutOfRoom
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.engine import Engine
from kvpass.runtime.longrope import request_for
from kvpass.runtime.request import Request
from kvpass.system.sizes import format_size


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
