"""The tensors behind the pool's blocks. A block is one run of bytes, with all the layers in it."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvpass.kernels.backend import Backend
from kvpass.kernels.plan import Slot
from kvpass.kernels.reference import read_kv
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache.arena import Arena
from kvpass.runtime.cache.pool import Block
from kvpass.runtime.cache.stream_order import StreamOrder
from kvpass.system.forks import cached_property


class Share(NamedTuple):
    """What one device has of the blocks."""

    of_a_block: float
    taken_bytes: int  # if it is a GPU


class KVStorage:
    def __init__(self, backend: Backend, most_bytes: int) -> None:
        self._backend = backend
        self.device = backend.device
        self.order = StreamOrder(backend.device)
        self._layers = backend.plan.layers
        self._parts = {
            False: [part for layer in self._layers for part in layer.exact_parts],
            True: [layer.sealed_part for layer in self._layers if layer.sealed_part],
        }
        self.block_bytes = {kind: sum(part.nbytes for part in parts) for kind, parts in self._parts.items()}
        self._arenas = {
            kind: Arena(size, most_bytes // size, backend.device)
            for kind, size in self.block_bytes.items()
            if size
        }
        self._tensors: dict[Slot, Tensor] = {}
        self._bound: dict[bool, Tensor] = {}

    @property
    def bytes_per_token(self) -> int:
        """In a full block."""
        return -(-(self.block_bytes[True] or self.block_bytes[False]) // BLOCK_SIZE)

    @property
    def device_bytes(self) -> int:
        """What the blocks take of a GPU's memory, free ones included."""
        return sum(arena.rows.nbytes for arena in self._arenas.values() if not arena.rows.is_cpu)

    @property
    def shares(self) -> dict[torch.device, Share]:
        return {self.device: Share(1, self.device_bytes)}

    def reserve(self, extent: dict[bool, int], limit_bytes: int | None = None) -> None:
        """Makes room for the blocks below each kind's extent, and for block 0, which stands in for none.

        No room is made in advance that would take a kind past the limit.
        """
        for kind, arena in self._arenas.items():
            arena.reserve(max(1, extent.get(kind, 0)), limit_bytes)
            if self._bound.get(kind) is not arena.rows:
                parts = self._parts[kind]
                for part, columns in zip(parts, arena.rows.split([p.nbytes for p in parts], 1), strict=True):
                    self._tensors[part.slot] = columns.view(part.dtype).unflatten(1, part.shape)
                    self._backend.bind(part.slot, self._tensors[part.slot])
                self._bound[kind] = arena.rows  # last, so that an interrupted call binds every tensor again

    def discard(self, block: Block) -> None:
        self._arenas[block.sealed].discard(block.number)

    def copy(self, source: Block, target: Block) -> None:
        self.row(target).copy_(self.row(source))

    def move_slots(self, block: Block, moves: dict[int, int]) -> None:
        """Within an exact block, gives each slot in `moves` the KV of the slot that it maps to."""
        slots = torch.tensor([[*moves], [*moves.values()]], device="cpu").to(self.device, non_blocking=True)
        for dtype, (starts, strides) in self._slot_layout.items():
            elements, (targets, sources) = (
                self.row(block).view(dtype),
                (starts + slots[..., None] * strides).flatten(1),
            )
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

    def read(
        self, index: int, blocks: list[int], sealed_blocks: list[int], length: int
    ) -> tuple[Tensor, Tensor]:
        """Copies of one layer's keys and values for one sequence, as [kv_heads, length, size]."""
        layer = self._layers[index]
        keys, values = self._tensors[layer.keys], self._tensors[layer.values]
        full = sealed_blocks[1 : length // BLOCK_SIZE]
        records = None if layer.sealed is None else self._tensors[layer.sealed][full]
        k, v = read_kv(keys, values, blocks, length, records, layer.bits)
        return k.to(layer.dtype), v.to(layer.dtype)

    def write(self, index: int, blocks: list[int], start: int, keys: Tensor, values: Tensor) -> None:
        """One layer's, as `read` gives them, to a sequence's exact blocks from the position `start` on."""
        layer, end = self._layers[index], start + keys.shape[1]
        edges = [start, *range(start - start % BLOCK_SIZE + BLOCK_SIZE, end, BLOCK_SIZE), end]
        for first, last in pairwise(edges):
            block, slot = blocks[first // BLOCK_SIZE], first % BLOCK_SIZE
            slots, rows = slice(slot, slot + last - first), slice(first - start, last - start)
            self._tensors[layer.keys][block, :, :, slots] = keys[:, rows].mT
            self._tensors[layer.values][block, :, slots] = values[:, rows]

    def packed_bytes(self, sealed: bool, tokens: int) -> int:
        return self.block_bytes[sealed] * tokens // BLOCK_SIZE

    def pack(self, block: Block, tokens: int) -> np.ndarray:
        """The bytes of a block's first tokens. For a full block on a CPU, they are no copy."""
        there = self.row(block)  # first, as the blocks may be moving to a larger arena
        self.order.catch_up()
        row = there.cpu().numpy()
        return row if tokens == BLOCK_SIZE else np.concatenate(list(self._filled(row, tokens)), axis=None)

    def unpack(self, block: Block, tokens: int, packed: np.ndarray | Tensor) -> None:
        """From what `pack` gave, or from a copy of a whole row."""
        if isinstance(packed, Tensor):
            self.row(block).copy_(packed, non_blocking=True)
            return
        row = packed
        if tokens < BLOCK_SIZE:
            row = np.zeros(self.block_bytes[False], np.uint8)
            views = list(self._filled(row, tokens))
            for view, end in zip(views, accumulate(view.size for view in views), strict=True):
                view[...] = packed[end - view.size : end].reshape(view.shape)
        self.row(block).copy_(torch.from_numpy(row))

    def row(self, block: Block) -> Tensor:
        return self._arenas[block.sealed].rows[block.number]

    def _filled(self, row: np.ndarray, tokens: int) -> Iterator[np.ndarray]:
        """The runs of an exact block's bytes that its first tokens fill."""
        start = 0
        for part in self._parts[False]:
            runs = row[start : start + part.nbytes].reshape(part.runs_of_tokens, -1)
            yield runs[:, : runs.shape[1] * tokens // BLOCK_SIZE]
            start += part.nbytes
