"""Where the web's event loop and the model's thread meet."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import AsyncIterator, Callable

from kvpass.runtime.batching.batcher import Batcher
from kvpass.serve.choice import Choice
from kvpass.serve.output import Delta
from kvpass.serve.refusal import Refusal

_IDLE_SECONDS = 0.1


class Worker:
    def __init__(self, batcher: Batcher, longest_queue: int) -> None:
        self.batcher = batcher
        self._capacity = batcher.max_running + longest_queue
        self._taken = 0  # choices that have not ended; the event loop alone counts them
        self._has_work = threading.Event()

    def work_while(self, goes_on: Callable[[], bool]) -> None:
        """On the model's thread."""
        while goes_on():
            self._has_work.clear()
            if any(self.batcher.load):
                self.batcher.advance()
            else:
                self._has_work.wait(_IDLE_SECONDS)

    def check_room(self, choices: int) -> None:
        if choices > self._capacity:
            raise Refusal(f"This server holds {self._capacity} choices at once. Ask for fewer.", "n")
        if self._taken + choices > self._capacity:
            message = f"The server is full, with {self._taken} choices running or waiting. Try again shortly."
            raise Refusal(message, code="queue_full", status=429)

    def submit(self, choices: list[Choice], on_end: Callable[[Choice], None]) -> AsyncIterator[Delta]:
        """On the event loop. The choices run, and `on_end` is called, even if no delta is read."""
        self.check_room(len(choices))
        loop, deltas = asyncio.get_running_loop(), asyncio.Queue[Delta]()
        unfinished = dict(enumerate(choices))

        def arrive(delta: Delta) -> None:
            deltas.put_nowait(delta)
            if delta.finish_reason or delta.error:
                self._taken -= 1
                on_end(unfinished.pop(delta.index))

        for choice in choices:
            choice.deliver = functools.partial(_call_on, loop, arrive)
        self._taken += len(choices)
        self.batcher.waiting.extend(choices)
        self._has_work.set()
        return _read(deltas, len(choices))


def _call_on(loop: asyncio.AbstractEventLoop, arrive: Callable[[Delta], None], delta: Delta) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed, so no client is left
        loop.call_soon_threadsafe(arrive, delta)


async def _read(deltas: asyncio.Queue[Delta], unfinished: int) -> AsyncIterator[Delta]:
    while unfinished:
        if (delta := await deltas.get()).error:
            raise delta.error
        unfinished -= delta.finish_reason is not None
        yield delta
