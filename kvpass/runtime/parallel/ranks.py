"""How the processes that run one model come to the same decisions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import xxhash
from torch import Tensor

from kvpass.errors import KVPassError


class OutOfStep(KVPassError):
    """Raised by all ranks at the same point, so they can go on together afterwards."""


class Ranks:
    """A process on its own. A subclass for several overrides all but the decisions built on `exchange`.

    Every rank must make the same calls in the same order. A topic names a call in errors.
    """

    rank, count = 0, 1

    def exchange(self, topic: str, values: Sequence[int] = ()) -> list[list[int]]:
        """The values of each rank."""
        return [list(values)]

    @contextmanager
    def together(self, topic: str, subject: object = None) -> Iterator[None]:
        """A block that all ranks enter with the same subject. If it raises on one, it does on all."""
        yield

    @contextmanager
    def computing(self, subject: object) -> Iterator[None]:
        """A block within `together` in which they exchange tensors, and nothing else."""
        yield

    def gathered(self, tensor: Tensor) -> Sequence[Tensor]:
        """That of each rank. All have one shape."""
        return [tensor]

    def summed(self, tensor: Tensor) -> Tensor:
        """May write to the tensor."""
        return tensor

    def leaders(self, topic: str, values: Sequence[int]) -> list[int]:
        return self.exchange(topic, () if self.rank else values)[0]

    def leaders_tensor(self, topic: str, integers: Tensor) -> Tensor:
        return integers if self.count == 1 else integers.new_tensor(self.leaders(topic, integers.tolist()))

    def least(self, topic: str, value: int) -> int:
        return min(values[0] for values in self.exchange(topic, [value]))

    def agree(self, topic: str, subject: object) -> bool:
        """Subjects are compared by their `repr`."""
        if self.count == 1:
            return True
        first, *others = self.exchange(topic, [digest_of(repr(subject))])
        return all(other == first for other in others)

    def share_random_state(self, device: torch.device) -> None:
        """Afterwards all draw what the first rank would."""
        if self.count == 1:
            return
        generators: list[tuple[Any, ...]] = [(torch,), (torch.get_device_module(device), device)]
        for api, *where in generators[: 1 if device.type == "cpu" else 2]:
            state = self.leaders("starting to sample", api.get_rng_state(*where).view(torch.int64).tolist())
            api.set_rng_state(torch.tensor(state, device="cpu").view(torch.uint8), *where)


ALONE = Ranks()


def digest_of(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="backslashreplace")) >> 1
