"""A digest of all that a token's KV depends on, but for the tokens."""

import sys
from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

from kvpass.kernels.backend import NUMERICS_VERSION, Backend
from kvpass.kernels.plan_text import to_text
from kvpass.runtime.cache.block_file import FORMAT_VERSION
from kvpass.weights.packed_tensor import PackedTensor, contents_of


class Fingerprint:
    """Reads every weight. The plan stands for the model's code, its config and the KV's format."""

    def __init__(self, backend: Backend, tensors: Mapping[str, Tensor]) -> None:
        self._weights = [tensors[name].detach() for name in backend.plan.weights]
        self._of_weights = self._read_weights()
        self.is_stale = False
        # torch computes the position table, with kernels that it picks for the CPU.
        platform = torch.__version__, torch.backends.cpu.get_cpu_capability(), sys.byteorder
        versions = repr((FORMAT_VERSION, NUMERICS_VERSION, backend.variant, *platform)).encode()
        self.digest = xxhash.xxh3_128_digest(versions + to_text(backend.plan) + self._of_weights)

    def still_holds(self) -> bool:
        """Sees the sparse edits that a call's own check misses. From a GPU, reading again costs too much."""
        if not self.is_stale and all(tensor.is_cpu for tensor in self._weights):
            self.is_stale = self._read_weights() != self._of_weights
        return not self.is_stale

    def _read_weights(self) -> bytes:
        state = xxhash.xxh3_128()
        for tensor in self._weights:
            state.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
            if isinstance(tensor, PackedTensor):
                state.update(repr(tensor).encode())
            state.update(contents_of(tensor).cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return state.digest()
