"""The tensors behind the blocks, for each group of layers and each device that has some of those."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvpass.kernels.backend import Backend
from kvpass.kernels.ops.attention import read_kv
from kvpass.kernels.plan import LayerKV, Var
from kvpass.kernels.step import BLOCK_SIZE, blocks_for
from kvpass.runtime.cache.layer_pool import LayerPool
from kvpass.runtime.cache.state_storage import StateStorage
from kvpass.runtime.cache.stream_order import StreamOrder

# A block of each group: as `pack` gives it, or as copies of its `rows`.
Payload = np.ndarray | list[Tensor]


class BlockTable(NamedTuple):
    """A text's blocks in one group. Index it with whether they are sealed."""

    exact: list[int]
    sealed: list[int]


def windows_of(layers: Sequence[LayerKV]) -> list[int]:
    """One for each group. Full attention has the window 0."""
    return list(dict.fromkeys(layer.window for layer in layers))


class KVStorage:
    def __init__(self, backends: Sequence[Backend], max_bytes: int) -> None:
        self.device = backends[0].device
        self.order = StreamOrder(*dict.fromkeys(backend.device for backend in backends))
        self.windows = windows_of([layer for backend in backends for layer in backend.plan.layers])
        self._layers: list[tuple[LayerKV, LayerPool]] = []
        self._groups: list[list[LayerPool]] = [[] for _ in self.windows]
        for backend in backends:
            layers, pools = backend.plan.layers, {}
            for window in windows_of(layers):
                group, own = self.windows.index(window), [kv for kv in layers if kv.window == window]
                pools[window] = LayerPool(backend, group, own, max_bytes)
                self._groups[group].append(pools[window])
            self._layers += [(layer, pools[layer.window]) for layer in layers]
        self._pools = [pool for pools in self._groups for pool in pools]
        # Recurrent layers are one more group, the last.
        states = StateStorage(backends, len(self.windows), max_bytes, self.order)
        self.states = states if states.pools else None
        self._groups += [[*states.pools]] if states.pools else []
        self._all_pools = [*self._pools, *states.pools]
        # For each group, of an exact block and of a sealed one.
        self.block_bytes = [(_bytes_in(pools, False), _bytes_in(pools, True)) for pools in self._groups]
        self.is_quantised = _bytes_in(self._pools, True) > 0
        self.gives_back = all(
            pool.device.type == "cpu" for pool in self._all_pools
        )  # the memory of freed blocks

    @property
    def bytes_per_token(self) -> int:
        """In a full block."""
        return -(-_bytes_in(self._pools, self.is_quantised) // BLOCK_SIZE)

    @property
    def state_bytes(self) -> int:
        """Of one text's recurrent state."""
        return self.block_bytes[-1][False] if self.states else 0

    @property
    def shares(self) -> dict[torch.device, tuple[float, int]]:
        """Each device's share of a block, and for a GPU what the blocks take of it, free ones included."""
        shares: Counter[torch.device] = Counter()
        taken = shares.copy()
        for pool in self._all_pools:
            shares[pool.device] += pool.block_bytes[False]
            taken[pool.device] += sum(arena.rows.nbytes for arena in pool.arenas if not arena.rows.is_cpu)
        return {device: (share / shares.total(), taken[device]) for device, share in shares.items()}

    def reserve(self, group: int, sealed: bool, count: int, limit_bytes: int) -> None:
        """Makes room for so many blocks. None is made in advance past a pool's share of the limit."""
        for pool in self._groups[group]:
            pool.reserve(
                sealed, count, limit_bytes * pool.block_bytes[False] // _bytes_in(self._all_pools, False)
            )

    def discard(self, group: int, sealed: bool, number: int, count: int = 1) -> None:
        for pool in self._groups[group] if self.block_bytes[group][sealed] else ():
            pool.arenas[sealed].discard(number, count)

    def copy(self, group: int, sealed: bool, source: int, target: int) -> None:
        for pool in self._groups[group]:
            pool.row(sealed, target).copy_(pool.row(sealed, source))

    def move_slots(self, group: int, number: int, moves: dict[int, int]) -> None:
        """Within an exact block, gives each slot in `moves` the KV of the slot that it maps to."""
        for pool in self._groups[group]:
            pool.move_slots(number, moves)

    def read(self, index: int, tables: Sequence[BlockTable], length: int) -> tuple[Tensor, Tensor]:
        """Copies of one layer's keys and values for one text, as [kv_heads, length, size].

        Blocks are read sealed up to the first that is still there exact.
        """
        layer, pool = self._layers[index]
        exact, sealed = (numbers[: blocks_for(length)] for numbers in tables[pool.group])
        full = sealed[1 : next((i for i in range(1, len(exact)) if exact[i]), None)]
        records = None if layer.sealed is None else pool.tensors[layer.sealed][full]
        k, v = read_kv(
            pool.tensors[layer.keys], pool.tensors[layer.values], exact, length, records, layer.bits
        )
        return k.to(self.device, layer.dtype), v.to(self.device, layer.dtype)

    def write(
        self, index: int, tables: Sequence[BlockTable], start: int, keys: Tensor, values: Tensor
    ) -> None:
        """One layer's, as `read` gives them, to a text's exact blocks from the position `start` on."""
        (layer, pool), end = self._layers[index], start + keys.shape[1]
        edges = [start, *range(start - start % BLOCK_SIZE + BLOCK_SIZE, end, BLOCK_SIZE), end]
        for first, last in pairwise(edges):
            block, slot = tables[pool.group].exact[first // BLOCK_SIZE], first % BLOCK_SIZE
            slots, rows = slice(slot, slot + last - first), slice(first - start, last - start)
            pool.tensors[layer.keys][block, :, :, slots] = keys[:, rows].mT
            pool.tensors[layer.values][block, :, slots] = values[:, rows]

    def rows(self, blocks: Sequence[int], sealed: bool) -> list[Tensor]:
        """The bytes of a block of each group, in place."""
        if not all(blocks):
            raise ValueError("A group has evicted its block. Skip an entry that is not whole.")
        return [pool.row(sealed, blocks[pool.group]) for pool in self._pools]

    def packed_bytes(self, sealed: bool, tokens: int) -> int:
        return _bytes_in(self._pools, sealed) * tokens // BLOCK_SIZE

    def pack(self, blocks: Sequence[int], sealed: bool, tokens: int) -> np.ndarray:
        """The bytes of the first tokens of a block of each group, layer by layer. They may be no copy."""
        there = self.rows(blocks, sealed)  # first, as the blocks may be moving to a larger arena
        self.order.catch_up()
        rows = [row.cpu().numpy() for row in there]
        if len(rows) == 1 and tokens == BLOCK_SIZE:
            return rows[0]
        return np.concatenate(self._filled(rows, sealed, tokens), axis=None)

    def unpack(self, blocks: Sequence[int], sealed: bool, tokens: int, payload: Payload) -> None:
        targets = self.rows(blocks, sealed)
        if isinstance(payload, np.ndarray):
            rows, start = [payload], 0
            if len(targets) > 1 or tokens < BLOCK_SIZE:
                rows = [np.zeros(len(target), np.uint8) for target in targets]
                for view in self._filled(rows, sealed, tokens):
                    view[...] = payload[start : (start := start + view.size)].reshape(view.shape)
            payload = list(map(torch.from_numpy, rows))
        for target, source in zip(targets, payload, strict=True):
            target.copy_(source, non_blocking=target.is_cuda and source.is_pinned())

    def _filled(self, rows: Sequence[np.ndarray], sealed: bool, tokens: int) -> list[np.ndarray]:
        views: dict[Var, np.ndarray] = {}
        for pool, row in zip(self._pools, rows, strict=True):
            views |= pool.filled(row, sealed, tokens)
        variables = ((kv.sealed,) if sealed else (kv.keys, kv.values) for kv, _ in self._layers)
        return [views[var] for own in variables for var in own if var]


def _bytes_in(pools: Sequence[LayerPool], sealed: bool) -> int:
    return sum(pool.block_bytes[sealed] for pool in pools)
