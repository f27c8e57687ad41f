"""A digest of all that a token's KV depends on, but for the tokens."""

import sys
from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

from kvpass.kernels.backend import NUMERICS_VERSION, Backend
from kvpass.kernels.plan_text import to_text
from kvpass.runtime.cache.block_file import FORMAT_VERSION


def fingerprint_of(backend: Backend, tensors: Mapping[str, Tensor]) -> bytes:
    """Reads every weight. The plan stands for the model's code, its config and the KV's format."""
    # torch computes the position table, with kernels that it picks for the CPU.
    platform = torch.__version__, torch.backends.cpu.get_cpu_capability(), sys.byteorder
    state = xxhash.xxh3_128(repr((FORMAT_VERSION, NUMERICS_VERSION, backend.variant, *platform)).encode())
    state.update(to_text(backend.plan))
    for name in backend.plan.weights:
        tensor = tensors[name].detach()
        state.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        state.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return state.digest()
