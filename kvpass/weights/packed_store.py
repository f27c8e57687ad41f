"""Memory for a model's packed matrices: new, or a file that an earlier process left.

A file can always be made again, so any trouble with it or its folder is just a miss.
docs/architecture.md has the format.
"""

import contextlib
import json
import logging
import mmap
import shutil
from collections.abc import Callable, Mapping
from itertools import accumulate
from pathlib import Path

import torch
import xxhash
from torch import Tensor
from transformers.utils.logging import tqdm

from kvpass import home
from kvpass.errors import KVPassError
from kvpass.kernels.backend import NUMERICS_VERSION
from kvpass.kernels.packed import Format, PackedMatrix, round_up
from kvpass.sizes import format_size, free_memory

FORMAT_VERSION = 1
MOST_BYTES = 64 << 30  # of all the files
_TRAILER = 256
_HUGE_PAGE = 2 << 20
_log = logging.getLogger(__name__)

Layouts = Mapping[str, tuple[Format, tuple[int, int]]]


def packed_matrices(
    layouts: Layouts, fill: Callable[[str, PackedMatrix], None], origin: str | None
) -> dict[str, PackedMatrix]:
    """Calls `fill` for each matrix, unless they were stored. `origin` stands for all that `fill` reads."""
    if not layouts:
        return {}
    sizes = [form.nbytes(*shape) for form, shape in layouts.values()]
    *starts, total = accumulate((round_up(size, 64) for size in sizes), initial=0)
    key = xxhash.xxh3_128_hexdigest(ascii((FORMAT_VERSION, NUMERICS_VERSION, origin, dict(layouts))).encode())
    path = home.folder("weights") / f"{key}.packed"
    stored = None if origin is None else _load(path, total)
    memory = _new_memory(total) if stored is None else stored
    matrices = {
        name: PackedMatrix(memory[start : start + size], *layout)
        for (name, layout), start, size in zip(layouts.items(), starts, sizes, strict=True)
    }
    if stored is None:
        with tqdm(
            total=sum(sizes), desc="kvpass: packing", unit="B", unit_scale=True, leave=False
        ) as progress:
            for name, matrix in matrices.items():
                fill(name, matrix)
                progress.update(matrix.data.nbytes)
        if origin is not None:
            _store(path, memory)
    return matrices


def _new_memory(size: int) -> Tensor:
    if size > (free := free_memory(torch.device("cpu"))):
        raise KVPassError(
            f"The packed weights need {format_size(size)}, but only {format_size(free)} of memory is free. "
            "Free some memory, or choose a smaller model or fewer bits."
        )
    return _as_tensor(mmap.mmap(-1, round_up(size, _HUGE_PAGE), access=mmap.ACCESS_COPY), size)


def _as_tensor(mapping: mmap.mmap, size: int) -> Tensor:
    # Huge pages stream faster. Not every system has them.
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    with torch.inference_mode(False):
        return torch.frombuffer(mapping, dtype=torch.uint8, count=size)


def _load(path: Path, size: int) -> Tensor | None:
    try:
        with path.open("rb") as file:
            if file.seek(0, 2) != size + _TRAILER:
                return None
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError as error:
        _log.debug("No packed weights from %s: %s", path, error)
        return None
    memory = _as_tensor(mapping, size)
    if mapping[size:] != _trailer(path, memory):
        return None
    home.mark_used(path)
    return memory


def _store(path: Path, memory: Tensor) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if len(memory) > min(MOST_BYTES, shutil.disk_usage(path.parent).free // 2):
            raise OSError(f"they would take {format_size(len(memory))}, which is too much of the disk")
        home.store(path, [memory.numpy().data, _trailer(path, memory)], most_bytes=MOST_BYTES)
    except OSError as error:
        _log.warning(
            "kvpass could not store the packed weights, so the next process will pack again: %s", error
        )


def _trailer(path: Path, memory: Tensor) -> bytes:
    """It comes last so that the weights start on a huge page."""
    fields = {
        "version": FORMAT_VERSION,
        "key": path.stem,
        "xxh3_128": xxhash.xxh3_128_hexdigest(memory.numpy().data),
    }
    return json.dumps(fields).encode().ljust(_TRAILER)
