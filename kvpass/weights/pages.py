"""Memory for weights and large buffers, that comes straight from the system, and goes straight back."""

import contextlib
import ctypes
import mmap

import torch
from torch import Tensor


def new_pages(size: int) -> Tensor:
    """Bytes that start on a page, and are zero."""
    try:
        mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"The system refused {size} bytes.") from error
    return as_tensor(mapping, size)


def as_tensor(mapping: mmap.mmap, size: int) -> Tensor:
    # Huge pages stream faster. Not every system has them.
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    with torch.inference_mode(False):
        return torch.frombuffer(mapping, dtype=torch.uint8, count=size)


def trim_heap() -> None:
    """glibc keeps freed memory that lies between blocks in use. Other C libraries have no such call."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
