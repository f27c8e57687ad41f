"""A file of weights, read in place."""

import contextlib
import math
import mmap
import os
from pathlib import Path

import torch
from torch import Tensor

from kvpass.errors import KVPassError
from kvpass.system.forks import cached_property
from kvpass.weights.file_matrix import FileMatrix
from kvpass.weights.weight_file import WeightFile

DOWNLOAD_AGAIN = "Download or copy it again."


def check_is_real_file(path: Path) -> None:
    """What a failed download or a clone without Git LFS leaves in the place of a file."""
    try:
        if not path.is_file():
            raise KVPassError(f"{path} is not a file, or is a broken link. {DOWNLOAD_AGAIN}")
        with path.open("rb") as file:
            start = file.read(64).removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise KVPassError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from error
    if start.startswith(b"version https://git-lfs"):
        raise KVPassError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise KVPassError(f"{path} is a web page, not the file itself. Download it from its raw address.")
    if not start:
        raise KVPassError(f"{path} is empty. {DOWNLOAD_AGAIN}")


class MappedFile:
    def __init__(self, path: Path) -> None:
        check_is_real_file(path)
        self.path = path
        try:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                # Edits to its tensors never reach the file.
                self.bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except OSError as error:
            raise KVPassError(
                f"{path} cannot be mapped: {error.strerror}. Copy it to a local disk."
            ) from error
        times = status.st_mtime_ns, status.st_ctime_ns
        self.identity = str(path.resolve()), status.st_size, *times, status.st_ino

    def tensor(self, name: str, start: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if start + size > len(self.bytes):
            raise KVPassError(
                f"{self.path} is cut short or corrupt: it has {len(self.bytes):,} bytes, but the tensor "
                f"{name!r} should end at {start + size:,}. {DOWNLOAD_AGAIN}"
            )
        if not size:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(self.bytes, dtype=dtype, count=math.prod(shape), offset=start).view(shape)

    def find(self, rows: Tensor) -> FileMatrix | None:
        """Where the file has a matrix, if that lies in the mapping row after row."""
        start = rows.data_ptr() - torch.frombuffer(self.bytes, dtype=torch.uint8).data_ptr()
        if not (rows.is_cpu and rows.is_contiguous() and 0 <= start <= len(self.bytes) - rows.nbytes):
            return None
        return FileMatrix(self._unmapped, start, rows.dtype, (len(rows), rows.shape[1]))

    @cached_property
    def _unmapped(self) -> WeightFile:
        return WeightFile.at(self.path)

    def release(self) -> None:
        """Takes the pages that were read out of this process's memory. Any edits to them are lost."""
        with contextlib.suppress(AttributeError, OSError):
            self.bytes.madvise(mmap.MADV_DONTNEED)


def release_all(files: list[MappedFile]) -> None:
    for file in files:
        file.release()
