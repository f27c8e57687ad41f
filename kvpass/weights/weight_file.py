"""A file that weights are read from for as long as a model runs.

It is never mapped: mapped pages count as the process's memory, and a fault in one kills it.
"""

import contextlib
import os
import weakref
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from kvpass.errors import KVPassError
from kvpass.system import forks

PAGE = 4096
_HASHED_AT_ONCE = 1 << 20


class WeightFile:
    """Safe for several threads. It gives the bytes that the file had when it was opened, or raises."""

    def __init__(self, file: BinaryIO, name: str, size: int | None = None) -> None:
        """Reads the whole file, or its first `size` bytes if no others matter. The caller closes `file`."""
        self.name = name
        self._descriptor = self._own(os.dup(file.fileno()))
        self._direct: int | None = None
        # Past the page cache, a read takes next to no CPU time and pushes nothing else out of memory.
        with contextlib.suppress(AttributeError, OSError):
            self._direct = self._own(os.open(f"/proc/self/fd/{self._descriptor}", os.O_RDONLY | os.O_DIRECT))
        self._lock = forks.new_lock()
        try:
            self._checked = self._status(), True  # the latest status, and whether the bytes were intact then
            self.size = self._checked[0][0] if size is None else size
            self.digest = self._hash()
        except OSError as error:
            raise self._unreadable(error) from error

    @classmethod
    def at(cls, path: Path) -> "WeightFile":
        try:
            with path.open("rb") as file:
                return cls(file, str(path))
        except OSError as error:
            raise KVPassError(
                f"{path} cannot be read: {error.strerror}. Put it back, or load the model again."
            ) from error

    def read(self, start: int, out: np.ndarray) -> None:
        """Fills these bytes, as far as the file reaches. Whole pages into whole pages are read fastest."""
        try:
            while True:
                before = self._checked
                is_whole = self._fill(start, out)
                if self._is_unchanged_since(before):
                    break
        except OSError as error:
            raise self._unreadable(error) from error
        if not is_whole:
            raise self._changed()

    def _fill(self, start: int, out: np.ndarray) -> bool:
        done, wanted = 0, min(len(out), self.size - start)
        direct = None if (start | len(out) | out.ctypes.data) % PAGE else self._direct
        if direct is not None:
            # Some file systems open a file so, and then refuse to read it. A real fault shows again below.
            # A fork during such a read can leave the bytes in pages that this process no longer has.
            with contextlib.suppress(OSError), forks.delaying_forks():
                done = os.preadv(direct, [out.data], start)
        while done < wanted:
            if not (count := os.preadv(self._descriptor, [out[done:].data], start + done)):
                return False
            done += count
        return True

    def _is_unchanged_since(self, before: tuple[tuple[int, ...], bool]) -> bool:
        """False if the file was only touched, renamed or linked. Raises if it has other bytes."""
        if self._status() != self._checked[0]:
            with self._lock:
                if (status := self._status()) != self._checked[0]:
                    self._checked = status, self._hash() == self.digest
        if not self._checked[1]:
            raise self._changed()
        return self._checked is before

    def _hash(self) -> str | None:
        state, memory = xxhash.xxh3_128(), np.empty(_HASHED_AT_ONCE, np.uint8)
        for start in range(0, self.size, _HASHED_AT_ONCE):
            if not self._fill(start, part := memory[: self.size - start]):
                return None
            state.update(part.data)
        return state.hexdigest()

    def _status(self) -> tuple[int, ...]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _own(self, descriptor: int) -> int:
        # Not at exit, when a thread may still be reading ahead.
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor

    def _changed(self) -> KVPassError:
        return KVPassError(
            f"{self.name} has changed, and the model reads its weights from it while it runs. "
            "Load the model again, and leave the file as it is while the model is in use."
        )

    def _unreadable(self, error: OSError) -> KVPassError:
        return KVPassError(
            f"The model's weights could not be read from {self.name}: {error.strerror or error}. "
            "Check the disk, and call again."
        )
