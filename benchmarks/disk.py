"""What the disk can read, with the page cache kept out of it. Linux only."""

import mmap
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

# More than a CPU's cache holds, as streamed weights are.
_READ, _READERS, _MEMORY = 4 << 20, 8, 96 << 20


class BareReader:
    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDONLY | os.O_DIRECT)
        self._reads_in_file = max(1, path.stat().st_size // _READ)
        self._memory = mmap.mmap(-1, _MEMORY, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._memory.write(bytes(_MEMORY))

    def seconds_for(self, size: int) -> float:
        def read_every(first: int) -> None:
            for index in range(first, -(-size // _READ), _READERS):
                into = memoryview(self._memory)[index * _READ % _MEMORY :][:_READ]
                os.preadv(self._file, [into], index % self._reads_in_file * _READ)

        with ThreadPoolExecutor(_READERS) as pool:
            began = time.perf_counter()
            list(pool.map(read_every, range(_READERS)))
            return time.perf_counter() - began


@contextmanager
def slowed_to(gb_s: float) -> Iterator[None]:
    """As if the disk were slower. It serves one read after another, and earns nothing while it is idle."""
    read, lock, free_at = os.preadv, threading.Lock(), 0.0

    def paced(file: int, buffers: list[memoryview], start: int) -> int:
        nonlocal free_at
        with lock:
            done_at = free_at = max(free_at, time.perf_counter()) + len(buffers[0]) / (gb_s * 1e9)
        count = read(file, buffers, start)
        time.sleep(max(0, done_at - time.perf_counter()))
        return count

    with mock.patch.object(os, "preadv", paced):
        yield


def forget_cached_pages(*folders: Path) -> None:
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # dirty pages would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
