"""A few buffers that the streamed stages pass through, filled ahead of their turn."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvpass.kernels.cpu.waiting import sleep_until_done
from kvpass.kernels.packed import round_up
from kvpass.runtime.streaming.stage import Stage
from kvpass.system import forks
from kvpass.weights.pages import new_pages
from kvpass.weights.weight_file import PAGE

# Solid-state disks reach their speed only with several reads under way.
_READERS = 8


class _Filling(NamedTuple):
    stage: int
    done: Future[None]


class _Threads(ThreadPoolExecutor):
    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        try:
            return super().submit(function, *args, **kwargs)
        except RuntimeError:  # the main thread has ended, and another still generates
            done: Future[None] = Future()
            done.set_result(function(*args, **kwargs))
            return done


class Ring:
    """Stage i always has the buffer i % buffers, so a backend is bound once. For one thread at a time."""

    def __init__(self, stages: Sequence[Stage], buffers: int, device: torch.device) -> None:
        self._stages = stages
        self._device = device
        size = round_up(max((stage.size for stage in stages), default=0), PAGE)
        self._buffers = [self._new_buffer(size) for _ in range(min(buffers, len(stages)))]
        self._start_threads()
        forks.repair_in_child(self, Ring._start_threads)

    def buffer_of(self, stage: int) -> Tensor:
        return self._buffers[stage % len(self._buffers)]

    def loaded(self, stage: Stage) -> Tensor:
        """A stage that stays, in memory of its own."""
        self._read(stage, memory := new_pages(stage.size))
        return memory.to(self._device)

    def acquire(self, stage: int) -> None:
        """Waits until the stage is in its buffer. All earlier ones have been released, or given up."""
        # They are on their way already, unless the last step was cut short.
        for ahead in range(stage, min(stage + len(self._buffers), len(self._stages))):
            self._request(ahead)
        sleep_until_done(filling := self._fillings[stage % len(self._buffers)].done)
        filling.result()

    def release(self, stage: int) -> None:
        """The buffer goes to its next stage, which may be in the next step."""
        following = stage + len(self._buffers)
        self._request(following if following < len(self._stages) else stage % len(self._buffers))

    def _request(self, stage: int) -> None:
        buffer = stage % len(self._buffers)
        known = self._fillings.get(buffer)
        if known is None or known.stage != stage or (known.done.done() and known.done.exception()):
            self._fillings.pop(buffer, None)  # first, in case this is interrupted
            self._fillings[buffer] = _Filling(stage, self._queue_fill(stage))

    def _queue_fill(self, stage: int) -> Future[None]:
        queue = self._queues[stage % len(self._buffers)]
        return queue.submit(self._read, self._stages[stage], self.buffer_of(stage))

    def _new_buffer(self, size: int) -> Tensor:
        return new_pages(size)

    def _read(self, stage: Stage, memory: Tensor) -> None:
        into = memory.numpy()
        reads = [self._readers.submit(r.file.read, r.start, into[r.at : r.at + r.size]) for r in stage.reads]
        # All of them, even if one has failed: the next stage must not be written over.
        wait(reads)
        for read in reads:
            read.result()

    def _start_threads(self) -> None:
        self._fillings: dict[int, _Filling] = {}
        # One thread takes a buffer's stages in order, so it ends up with the last that was asked for.
        self._queues = [_Threads(1, "kvpass-ring") for _ in self._buffers]
        self._readers = _Threads(_READERS, "kvpass-read")
