"""A digest of all that a token's KV depends on, but for the tokens."""

import sys
from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

from kvpass.kernels.backend import NUMERICS_VERSION
from kvpass.kernels.plan import Plan
from kvpass.kernels.plan_text import to_text
from kvpass.runtime.cache.block_file import FORMAT_VERSION
from kvpass.weights.packed_tensor import PackedTensor, contents_of, file_matrix_of


class Fingerprint:
    """Reads every weight. The plan stands for the model's code, its config and the KV's format."""

    def __init__(self, plan: Plan, variant: str, tensors: Mapping[str, Tensor]) -> None:
        weights = [tensors[name].detach() for name in plan.weights]
        # Those in files are watched by whatever reads them.
        self._editable = [tensor for tensor in weights if file_matrix_of(tensor) is None]
        self._of_editable = _digest(self._editable)
        of_all = self._of_editable if len(self._editable) == len(weights) else _digest(weights)
        self.is_stale = False
        # torch computes the position table, with kernels that it picks for the CPU.
        platform = torch.__version__, torch.backends.cpu.get_cpu_capability(), sys.byteorder
        versions = repr((FORMAT_VERSION, NUMERICS_VERSION, variant, *platform)).encode()
        self.digest = xxhash.xxh3_128_digest(versions + to_text(plan) + of_all)

    def still_holds(self) -> bool:
        """Sees the sparse edits that a call's own check misses. From a GPU, reading again costs too much."""
        if not self.is_stale and all(tensor.is_cpu for tensor in self._editable):
            self.is_stale = _digest(self._editable) != self._of_editable
        return not self.is_stale


def _digest(weights: list[Tensor]) -> bytes:
    state = xxhash.xxh3_128()
    for tensor in weights:
        state.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        matrix = file_matrix_of(tensor)
        # A matrix of the model's own dtype has the same digest in a file as in memory.
        if isinstance(tensor, PackedTensor) and (matrix is None or matrix.form != tensor.dtype):
            state.update(repr(tensor).encode())
        if matrix is None:
            state.update(contents_of(tensor).cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        for part in () if matrix is None else matrix.parts():
            state.update(part)
    return state.digest()
