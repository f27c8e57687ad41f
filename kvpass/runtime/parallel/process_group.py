"""The ranks of a launched job, over `torch.distributed`."""

import atexit
import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from kvpass.errors import KVPassError
from kvpass.runtime.parallel.ranks import ALONE, OutOfStep, Ranks, digest_of
from kvpass.system import forks

# Most exchanges fit one message: a topic, the number of values, and this many of them.
_FRAME = 132
# A rank may be hours behind with its prompts. One that has died is noticed by its closed connection.
_TIMEOUT = timedelta(days=7)
_FAILED, _FINISHED = "raising an error", "finishing"


def launched_ranks() -> Ranks:
    """All processes of the job. The first call waits for the others."""
    if not dist.is_available():
        return ALONE
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
        _init_process_group()
    return _ranks_of(dist.group.WORLD) if dist.is_initialized() and dist.get_world_size() > 1 else ALONE


def _init_process_group() -> None:
    try:
        PartialState(cpu=not torch.cuda.is_available())
        # It has not, if the program made an `Accelerator()` on a machine with no GPU.
        if not dist.is_initialized():
            dist.init_process_group("gloo")
    except (ValueError, RuntimeError) as error:
        raise KVPassError(
            f"WORLD_SIZE is set, but the other ranks cannot be reached: {str(error).splitlines()[0]}. "
            "Start the job with torchrun or accelerate launch, or unset WORLD_SIZE."
        ) from error


@functools.lru_cache(maxsize=1)
def _ranks_of(world: object) -> Ranks:
    return GroupRanks()


class GroupRanks(Ranks):
    """In groups of their own, so that the program's messages never mix with these."""

    def __init__(self) -> None:
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self._groups: dict[str, Any] = {"cpu": dist.new_group(backend="gloo", timeout=_TIMEOUT)}
        self._lock = forks.new_lock(reentrant=True)
        self._depth = 0  # of `together` blocks
        self._has_diverged = False  # the ranks have seen that they differ, and are leaving those blocks
        self._closed_because: str | None = None  # why the groups are closed
        self._is_fork = False
        atexit.register(self._end_threads)
        forks.repair_in_child(self, GroupRanks._leave_groups_to_parent)

    def exchange(self, topic: str, values: Sequence[int] = ()) -> list[list[int]]:
        with self._lock:
            frames = self._gathered_lists([digest_of(topic), len(values), *values[:_FRAME]], 2 + _FRAME)
            if others := [rank for rank, frame in enumerate(frames) if frame[0] != frames[self.rank][0]]:
                if frames[others[0]][0] == digest_of(_FAILED):
                    raise self._diverged(f"Rank {others[0]} has raised an error, which ends this call too.")
                raise self._mismatch(f"Rank {self.rank} is {topic}, and rank {others[0]} is not")
            if (longest := max(frame[1] for frame in frames)) <= _FRAME:
                return [frame[2 : 2 + frame[1]] for frame in frames]
            whole = self._gathered_lists(values, longest)
            return [values[: frame[1]] for values, frame in zip(whole, frames, strict=True)]

    @contextmanager
    def together(self, topic: str, subject: object = None) -> Iterator[None]:
        with self._lock:
            self._depth += 1
            self._has_diverged &= self._depth > 1
            try:
                self._check(topic, subject)
                yield
                if self._depth == 1 and not self._has_diverged:
                    self.exchange(_FINISHED)
            except BaseException:
                # The others are at their next exchange, or will come to it.
                if self._depth == 1 and not self._has_diverged:
                    with suppress(KVPassError):
                        self.exchange(_FAILED)
                raise
            finally:
                self._depth -= 1

    @contextmanager
    def computing(self, subject: object) -> Iterator[None]:
        self._check("running a step", subject)
        try:
            yield
        except BaseException as error:
            # The others wait for a tensor, and no message can tell them more than a closed connection.
            was_open = self._closed_because is None
            self._close(f"rank {self.rank} was stopped within a step by {error!r}")
            if was_open and isinstance(error, Exception):
                raise self._closed_error() from error
            raise

    def gathered(self, tensor: Tensor) -> Sequence[Tensor]:
        parts = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(self.count)]
        self._collect(dist.all_gather, parts, tensor.contiguous())
        return parts

    def summed(self, tensor: Tensor) -> Tensor:
        if self.count == 2:
            self._collect(dist.all_reduce, tensor := tensor.contiguous())
            return tensor
        # An all-reduce orders its sum by an element's place, and a token's bits must not depend on that.
        return functools.reduce(Tensor.add_, self.gathered(tensor))

    def _check(self, topic: str, subject: object) -> None:
        if not self.agree(topic, subject):
            raise self._mismatch(f"The ranks are {topic}, but not the same")

    def _gathered_lists(self, values: Sequence[int], length: int) -> list[list[int]]:
        padded = torch.tensor([*values, *[0] * (length - len(values))], dtype=torch.int64, device="cpu")
        return [part.tolist() for part in self.gathered(padded)]

    def _collect(self, collective: Any, *tensors: Any) -> None:
        if self._closed_because is None:
            kind = tensors[-1].device.type
            try:
                if kind not in self._groups:
                    self._groups[kind] = dist.new_group(backend=dist.get_default_backend_for_device(kind))
                collective(*tensors, group=self._groups[kind])
                return
            except RuntimeError as error:
                cause = str(error).splitlines()[0].rpartition("] ")[2].partition(". ")[0]
                self._close(f"another rank has died, or cannot be reached ({cause})")
        raise self._closed_error()

    def _leave_groups_to_parent(self) -> None:
        """A child shares their connections, and has none of their threads."""
        atexit.unregister(self._end_threads)
        self._is_fork, self._closed_because = True, "this process is a fork"

    def _closed_error(self) -> KVPassError:
        if self._is_fork:
            return KVPassError(
                f"This process was forked from rank {self.rank}, and cannot take its part among the ranks. "
                "Make the call in the rank itself."
            )
        return KVPassError(f"The ranks cannot go on together: {self._closed_because}. Launch the job again.")

    def _close(self, reason: str) -> None:
        self._closed_because = self._closed_because or reason
        while self._groups:
            _, group = self._groups.popitem()
            with suppress(RuntimeError, ValueError):
                group.abort()
                dist.destroy_process_group(group)

    def _end_threads(self) -> None:
        """Gloo's threads take the GIL to drop a tensor, which aborts a process that Python is finalising."""
        self._closed_because = self._closed_because or "Python is exiting"
        if "cpu" in self._groups:
            with suppress(RuntimeError, ValueError):  # the program may have destroyed all groups
                dist.destroy_process_group(self._groups.pop("cpu"))

    def _diverged(self, message: str) -> OutOfStep:
        self._has_diverged = True
        return OutOfStep(message)

    def _mismatch(self, difference: str) -> OutOfStep:
        return self._diverged(
            f"{difference}. Every rank has to make the same calls, in the same order, "
            "with the same model and arguments."
        )
