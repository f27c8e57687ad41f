"""Memory for weights that comes straight from the system, and goes straight back."""

import contextlib
import mmap

import torch
from torch import Tensor


def new_pages(size: int) -> Tensor:
    """Bytes that start on a page, and are zero."""
    return as_tensor(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), size)


def as_tensor(mapping: mmap.mmap, size: int) -> Tensor:
    # Huge pages stream faster. Not every system has them.
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    with torch.inference_mode(False):
        return torch.frombuffer(mapping, dtype=torch.uint8, count=size)
