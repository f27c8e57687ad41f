"""Cuts a repair's passes over a prompt, and the work between them, to the size of the engine's steps."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from kvpass.kernels.step import Watch
from kvpass.runtime.prefill import Rows
from kvpass.runtime.queries import Queries
from kvpass.runtime.request import Request


@dataclass
class Pass:
    """Tokens to compute, in order. How steps divide them changes no bit."""

    positions: list[int]
    watched: int = 0  # how many of the last have their queries kept
    layers: range = range(0)
    seen: list[list[Queries]] = field(default_factory=list)  # by step, and then by layer

    def queries(self) -> Iterator[tuple[int, Queries]]:
        for layer, *parts in zip(self.layers, *self.seen, strict=True):
            yield layer, parts[0]._replace(rotated=torch.cat([part.rotated for part in parts]))


# A pass, which is complete when the iterator goes on. Or the cost, in tokens, of what it has just done.
Work = Iterator[Pass | float]


class SteppedWork:
    """A `Prefill`."""

    def __init__(self, request: Request, work: Work) -> None:
        self._request, self._work = request, work
        self._pass: Pass | None = None
        self._done, self._is_over = 0, False

    @property
    def pending(self) -> int:
        if self._pass:
            return len(self._pass.positions) - self._done
        return len(self._request.tokens) - self._request.computed

    def schedule(self, count: int) -> Rows:
        while count > 0 and not (self._pass or self._is_over):
            if (item := next(self._work, None)) is None:
                self._is_over = True
            elif isinstance(item, Pass):
                self._pass, self._done = item, 0
            else:
                count -= math.ceil(item)
        if self._pass is None:
            return Rows([], [])
        positions = self._pass.positions[self._done : self._done + count]
        watched = range(max(0, self.pending - self._pass.watched), len(positions))
        watch = Watch(watched, self._pass.layers, []) if watched else None
        return Rows([self._request.tokens[position] for position in positions], positions, watch)

    def commit(self, rows: Rows) -> None:
        if self._pass is not None:
            self._done += len(rows.positions)
            self._pass.seen += [rows.watch.seen] if rows.watch else []
            self._pass = self._pass if self.pending else None
        if self._is_over:
            self._request.prefill = None
