"""The tensors behind the pool's blocks. They grow as blocks are needed."""

import torch
from torch import Tensor

from kvpass.kernels.backend import Backend
from kvpass.kernels.plan import Slot
from kvpass.kernels.reference import read_kv


class KVStorage:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._layers = backend.plan.layers
        self._tensors: dict[Slot, Tensor] = {}
        self._capacity = 0
        self.bytes_per_token = sum(layer.bytes_per_token for layer in self._layers)

    def reserve(self, blocks: int, limit: int) -> None:
        """Makes room for blocks [0, blocks), and some more, but never for more than `limit`."""
        if blocks <= self._capacity:
            return
        capacity = min(max(blocks, 2 * self._capacity), limit)
        self._capacity = 0  # if this is interrupted, the next call binds every tensor again
        # A tensor at a time, so that growing never needs room for two copies of the pool.
        for layer in self._layers:
            for slot, shape in layer.block_shapes.items():
                old = self._tensors.get(slot)
                if old is None or len(old) < capacity:
                    grown = torch.empty(capacity, *shape, dtype=layer.dtype, device=self._backend.device)
                    if old is not None:
                        grown[: len(old)] = old
                    self._tensors[slot] = grown
                self._backend.bind(slot, self._tensors[slot])
        self._capacity = capacity

    def read(self, index: int, blocks: list[int], length: int) -> tuple[Tensor, Tensor]:
        """Copies of one layer's keys and values for one sequence, as [kv_heads, length, size]."""
        layer = self._layers[index]
        return read_kv(self._tensors[layer.keys], self._tensors[layer.values], blocks, length)
