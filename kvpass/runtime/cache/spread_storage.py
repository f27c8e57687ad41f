"""Blocks whose layers lie on several devices, each beside the weights that read it."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from kvpass.kernels.backend import Backend
from kvpass.runtime.cache.pool import Block
from kvpass.runtime.cache.storage import KVStorage, Share
from kvpass.runtime.cache.stream_order import StreamOrder


class SpreadStorage(KVStorage):
    """Packed, a block has the same bytes as on one device. It has no `row`, and so no host tier."""

    def __init__(self, backends: Sequence[Backend], most_bytes: int) -> None:
        self._storages = [KVStorage(backend, most_bytes) for backend in backends if backend.plan.layers]
        self._places = [
            (storage, index) for storage in self._storages for index in range(len(storage._layers))
        ]
        self.device = backends[0].device
        self.order = StreamOrder(*dict.fromkeys(backend.device for backend in backends))
        self.block_bytes = {kind: sum(s.block_bytes[kind] for s in self._storages) for kind in (False, True)}

    @property
    def shares(self) -> dict[torch.device, Share]:
        shares: dict[torch.device, Share] = {}
        for storage in self._storages:
            of_a_block, taken = shares.get(storage.device, (0, 0))
            shares[storage.device] = Share(of_a_block + self._share_of(storage), taken + storage.device_bytes)
        return shares

    def reserve(self, extent: dict[bool, int], limit_bytes: int | None = None) -> None:
        for storage in self._storages:
            storage.reserve(extent, limit_bytes and round(limit_bytes * self._share_of(storage)))

    def discard(self, block: Block) -> None:
        for storage in self._storages:
            storage.discard(block)

    def copy(self, source: Block, target: Block) -> None:
        for storage in self._storages:
            storage.copy(source, target)

    def move_slots(self, block: Block, moves: dict[int, int]) -> None:
        for storage in self._storages:
            storage.move_slots(block, moves)

    def read(
        self, index: int, blocks: list[int], sealed_blocks: list[int], length: int
    ) -> tuple[Tensor, Tensor]:
        storage, layer = self._places[index]
        keys, values = storage.read(layer, blocks, sealed_blocks, length)
        return keys.to(self.device), values.to(self.device)

    def write(self, index: int, blocks: list[int], start: int, keys: Tensor, values: Tensor) -> None:
        storage, layer = self._places[index]
        storage.write(layer, blocks, start, keys, values)

    def pack(self, block: Block, tokens: int) -> np.ndarray:
        self.order.catch_up()
        return np.concatenate([storage.pack(block, tokens) for storage in self._storages])

    def unpack(self, block: Block, tokens: int, packed: np.ndarray | Tensor) -> None:
        ends = [0, *accumulate(storage.packed_bytes(block.sealed, tokens) for storage in self._storages)]
        for storage, start, end in zip(self._storages, ends, ends[1:], strict=False):
            storage.unpack(block, tokens, packed[start:end])

    def _share_of(self, storage: KVStorage) -> float:
        return storage.block_bytes[False] / self.block_bytes[False]
