"""The blocks of one group's layers on one device. A block is one run of bytes, with all those layers."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from kvpass.kernels.backend import Backend
from kvpass.kernels.plan import BlockPart, Var
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache.arena import Arena
from kvpass.system.forks import cached_property


class Layer(Protocol):
    @property
    def exact_parts(self) -> Sequence[BlockPart]: ...

    @property
    def sealed_part(self) -> BlockPart | None: ...


class LayerPool:
    """Pairs are of exact and of sealed blocks."""

    def __init__(self, backend: Backend, group: int, layers: Sequence[Layer], max_bytes: int) -> None:
        self.device, self.group = backend.device, group
        self.tensors: dict[Var, Tensor] = {}
        self._backend = backend
        self._parts = (
            [part for layer in layers for part in layer.exact_parts],
            [layer.sealed_part for layer in layers if layer.sealed_part],
        )
        self.block_bytes = [sum(part.nbytes for part in parts) for parts in self._parts]
        self.arenas = [Arena(size, 1 + max_bytes // size, self.device) for size in self.block_bytes if size]
        self._bound: dict[int, Tensor] = {}
        for sealed in range(len(self.arenas)):
            self.reserve(sealed, 1)  # the null block

    def reserve(self, sealed: int, count: int, limit_bytes: int | None = None) -> None:
        (arena := self.arenas[sealed]).reserve(count, limit_bytes)
        if self._bound.get(sealed) is not arena.rows:
            parts = self._parts[sealed]
            for part, columns in zip(parts, arena.rows.split([p.nbytes for p in parts], 1), strict=True):
                self.tensors[part.var] = columns.view(part.dtype).unflatten(1, part.shape)
                self._backend.bind(part.var, self.tensors[part.var])
            self._bound[sealed] = arena.rows  # last, so that an interrupted call binds every tensor again

    def row(self, sealed: bool, number: int) -> Tensor:
        return self.arenas[sealed].rows[number]

    def filled(self, row: np.ndarray, sealed: bool, tokens: int) -> dict[Var, np.ndarray]:
        """For each part of a block, the view of the bytes that its first tokens fill."""
        parts, views = self._parts[sealed], {}
        for part, end in zip(parts, accumulate(part.nbytes for part in parts), strict=True):
            runs = row[end - part.nbytes : end].reshape(part.runs_of_tokens or 1, -1)
            views[part.var] = runs[:, : runs.shape[1] * tokens // BLOCK_SIZE]
        return views

    def move_slots(self, number: int, moves: dict[int, int]) -> None:
        slots = torch.tensor([[*moves], [*moves.values()]], device="cpu").to(self.device, non_blocking=True)
        for dtype, (starts, strides) in self._slot_layout.items():
            elements = self.row(False, number).view(dtype)
            targets, sources = (starts + slots[..., None] * strides).flatten(1)
            elements.index_copy_(0, targets, elements[sources])

    @cached_property
    def _slot_layout(self) -> dict[torch.dtype, tuple[Tensor, Tensor]]:
        """Where each element of an exact block's first slot lies, and how far on the next slot has it."""
        found: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)
        start = 0
        for part in self._parts[False]:
            first, end = (offset // part.dtype.itemsize for offset in (start, start + part.nbytes))
            places = torch.arange(first, end, device=self.device).view(part.runs_of_tokens, BLOCK_SIZE, -1)
            found[part.dtype].append(torch.stack([places[:, 0], places[:, 1] - places[:, 0]]).flatten(1))
            start += part.nbytes
        return {dtype: tuple(torch.cat(pieces, 1)) for dtype, pieces in found.items()}
