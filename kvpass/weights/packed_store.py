"""Room for a model's packed matrices: new memory, or a file that an earlier process may have left.

A file can always be made again, so any trouble with it or its folder is just a miss.
docs/reference/formats.md has the format.
"""

import json
import logging
import mmap
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch
import xxhash
from filelock import FileLock
from torch import Tensor
from transformers.utils.logging import tqdm

from kvpass.errors import KVPassError
from kvpass.kernels.backend import NUMERICS_VERSION
from kvpass.kernels.packed import Format, PackedMatrix, round_up
from kvpass.system import home
from kvpass.system.sizes import format_size, free_memory
from kvpass.weights.file_matrix import FileMatrix
from kvpass.weights.packed_tensor import Stored
from kvpass.weights.pages import as_tensor, new_pages
from kvpass.weights.scratch_file import ALIGNMENT, aligned_offsets, scratch_file
from kvpass.weights.weight_file import WeightFile

FORMAT_VERSION = 1
MAX_BYTES = 64 << 30  # of all the files
_TRAILER = 256
_log = logging.getLogger(__name__)

Layouts = Mapping[str, tuple[Format, tuple[int, int]]]
Fill = Callable[[str, PackedMatrix], None]


class PackedStore:
    """Where each matrix lies in one run of memory, and the file for that. Without an origin it has none."""

    def __init__(self, layouts: Layouts, origin: str | None) -> None:
        *starts, self.nbytes = aligned_offsets(form.nbytes(*shape) for form, shape in layouts.values())
        self._layouts, self.places = layouts, dict(zip(layouts, starts, strict=True))
        self.path = None if origin is None else _path(layouts, origin)

    def new_memory(self) -> Tensor:
        return _new_memory(self.nbytes)

    def matrices_in(self, memory: Tensor) -> dict[str, PackedMatrix]:
        return {
            name: PackedMatrix(memory[self.places[name] :][: form.nbytes(*shape)], form, shape)
            for name, (form, shape) in self._layouts.items()
        }

    def load(self) -> Tensor | None:
        return _load(self.path, self.nbytes) if self.path else None

    def save(self, memory: Tensor) -> None:
        if self.path:
            _store(self.path, [memory.numpy().data], self.nbytes)


def packed_matrices(layouts: Layouts, fill: Fill, origin: str | None, in_file: bool) -> dict[str, Stored]:
    """Calls `fill` for each matrix, unless they were stored. `origin` stands for all that `fill` reads.

    With `in_file` they stay in the file, and only one is in memory at a time.
    """
    if not layouts:
        return {}
    store = PackedStore(layouts, origin)
    if in_file:
        file = _in_file(layouts, fill, store.path, store.nbytes)
        return {name: FileMatrix(file, store.places[name], *layout) for name, layout in layouts.items()}
    if (memory := store.load()) is None:
        matrices = store.matrices_in(memory := store.new_memory())
        for name in _with_progress(layouts):
            fill(name, matrices[name])
        store.save(memory)
    return dict(store.matrices_in(memory))


def _in_file(layouts: Layouts, fill: Fill, path: Path | None, total: int) -> WeightFile:
    def parts() -> Iterator[memoryview]:
        for name in _with_progress(layouts):
            form, shape = layouts[name]
            memory = _new_memory(round_up(size := form.nbytes(*shape), ALIGNMENT))
            fill(name, PackedMatrix(memory[:size], form, shape))
            yield memory.numpy().data

    file = _open(path, total) if path else None
    if path and file is None:
        # Of several ranks, one packs and the others wait for its file.
        with suppress(OSError, NotImplementedError), FileLock(home.made(path.parent) / "packing.lock"):
            if (file := _open(path, total)) is None:
                _store(path, parts(), total)
                file = _open(path, total)
    return file or scratch_file(parts(), total)


def _path(layouts: Layouts, origin: str) -> Path:
    key = xxhash.xxh3_128_hexdigest(ascii((FORMAT_VERSION, NUMERICS_VERSION, origin, dict(layouts))).encode())
    return home.folder("weights") / f"{key}.packed"


def _with_progress(layouts: Layouts) -> Iterator[str]:
    sizes = {name: form.nbytes(*shape) for name, (form, shape) in layouts.items()}
    with tqdm(
        total=sum(sizes.values()), desc="kvpass: packing", unit="B", unit_scale=True, leave=False
    ) as progress:
        for name, size in sizes.items():
            yield name
            progress.update(size)


def _new_memory(size: int) -> Tensor:
    if size > (free := free_memory(torch.device("cpu"))):
        raise KVPassError(
            f"The packed weights need {format_size(size)}, but only {format_size(free)} of memory is free. "
            "Free some memory, choose a smaller model or fewer bits, or stream them with weight_memory."
        )
    return new_pages(size)


def _load(path: Path, size: int) -> Tensor | None:
    try:
        with path.open("rb") as file:
            if file.seek(0, 2) != size + _TRAILER:
                return None
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except OSError as error:
        _log.debug("No packed weights from %s: %s", path, error)
        return None
    memory = as_tensor(mapping, size)
    if mapping[size:] != _trailer(path, xxhash.xxh3_128_hexdigest(memory.numpy().data)):
        return None
    home.mark_used(path)
    return memory


def _open(path: Path, size: int) -> WeightFile | None:
    # First, as a file whose times change is read all over again.
    home.mark_used(path)
    try:
        with path.open("rb") as file:
            file.seek(size)
            trailer, opened = file.read(_TRAILER + 1), WeightFile(file, str(path), size)
    except (OSError, KVPassError) as error:
        _log.debug("No packed weights from %s: %s", path, error)
        return None
    return opened if trailer == _trailer(path, opened.digest) else None


def _store(path: Path, parts: Iterable[memoryview], size: int) -> None:
    def with_trailer() -> Iterator[bytes | memoryview]:
        state = xxhash.xxh3_128()
        for part in parts:
            state.update(part)
            yield part
        yield _trailer(path, state.hexdigest())

    try:
        if size > min(MAX_BYTES, shutil.disk_usage(home.made(path.parent)).free // 2):
            raise OSError(f"they would take {format_size(size)}, which is too much of the disk")
        home.store(path, with_trailer(), max_bytes=MAX_BYTES)
    except OSError as error:
        _log.warning(
            "kvpass could not store the packed weights, so the next process will pack again: %s", error
        )


def _trailer(path: Path, digest: str | None) -> bytes:
    """It comes last so that the weights start on a huge page."""
    fields = {"version": FORMAT_VERSION, "key": path.stem, "xxh3_128": digest}
    return json.dumps(fields).encode().ljust(_TRAILER)
