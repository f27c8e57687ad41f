"""The disk tier's folder, which several processes share: who may read it, and how full it gets."""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from filelock import FileLock

from kvpass.errors import KVPassError

_BUCKET = re.compile(r"[0-9a-f]{2}")
_OWN_FILE = re.compile(r"[0-9a-f]{8}-[0-9a-f]{16}-[0-9a-v]{0,64}-[0-9a-f]{32}\.kv")
_PAGE = 4096
_LOCK_SECONDS = 5
# Eviction has to look at every file, so it makes room for many at a time.
_SHARE_LEFT = 0.9


class StoredFile(NamedTuple):
    used_at: int
    path: Path
    size: int


class Folder:
    """Reading needs no lock, as files appear whole. Changes are made inside `locked`."""

    def __init__(self, cache_dir: Path, cap: int) -> None:
        # A folder of its own, as the user's may hold other things and be open to others.
        self.path = cache_dir / "kvpass-kv"
        self.cap = cap
        self._used: int | None = None  # None until this process has counted for itself
        self._got_lock = True

    def prepare(self) -> None:
        """Makes the folder if it is missing, and raises OSError unless it is this user's alone."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path.mkdir(mode=0o700, exist_ok=True)
        if hasattr(os, "geteuid"):
            status = self.path.stat()
            # Another user's link could lead to any folder of ours.
            if {status.st_uid, self.path.lstat().st_uid} != {os.geteuid()}:
                raise PermissionError(errno.EPERM, "It belongs to another user", str(self.path))
            if status.st_mode & 0o077:
                self.path.chmod(stat.S_IMODE(status.st_mode) & 0o700)

    def names_in(self, bucket: Path, start: str) -> list[str]:
        try:
            names = os.listdir(bucket)  # noqa: PTH208 (a Path for each name takes ten times as long)
        except FileNotFoundError:
            return []
        return [name for name in names if name.startswith(start) and _OWN_FILE.fullmatch(name)]

    def files(self) -> Iterator[StoredFile]:
        """The cache's own files, of any model and format version. Links are never followed."""
        for bucket in _entries(self.path):
            if _BUCKET.fullmatch(bucket.name) and bucket.is_dir(follow_symlinks=False):
                for file in _entries(bucket.path):
                    if _OWN_FILE.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                        with contextlib.suppress(FileNotFoundError):
                            status = file.stat()
                            yield StoredFile(status.st_mtime_ns, Path(file.path), _on_disk(status.st_size))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self.prepare()
        # A process that was suspended with the lock is waited for once, not at every call.
        patience, self._got_lock = _LOCK_SECONDS * self._got_lock, False
        with FileLock(self.path / "lock", timeout=patience, mode=0o600):
            self._got_lock = True
            (self.path / "unfinished").unlink(missing_ok=True)
            recorded = None if self._used is None else self._read_usage()
            self._used = sum(file.size for file in self.files()) if recorded is None else recorded
            # If this process is killed, the next finds no record and counts again.
            (self.path / "usage").unlink(missing_ok=True)
            yield
            with self._create(self.path / "usage") as file:
                file.write(b"%d %d" % (self._used, self._used))

    def could_hold(self, size: int) -> bool:
        return _on_disk(size) <= self.cap - _PAGE

    def add(self, path: Path, size: int, write: Callable[[BinaryIO], None], spare: Collection[Path]) -> bool:
        """Returns False if there is no room without evicting one of the files to spare."""
        assert self._used is not None
        size, room = _on_disk(size), self.cap - _PAGE
        if self._used + size > room and self.could_hold(size):
            self._evict(min(room - size, int(_SHARE_LEFT * room)), spare)
        if self._used + size > room:
            return False
        path.parent.mkdir(mode=0o700, exist_ok=True)
        unfinished = self.path / "unfinished"
        try:
            with self._create(unfinished) as file:
                write(file)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
        self._used += size
        return True

    def remove(self, path: Path) -> None:
        assert self._used is not None
        with contextlib.suppress(FileNotFoundError):
            size = _on_disk(path.lstat().st_size)
            path.unlink()
            self._used -= size
        with contextlib.suppress(OSError):
            path.parent.rmdir()  # if it is empty

    def clear(self, start: str | tuple[str, ...] = "") -> None:
        """Removes the files whose names begin so. It raises if it cannot, as prompts would stay behind."""
        try:
            with self.locked():
                for file in list(self.files()):
                    if file.path.name.startswith(start):
                        self.remove(file.path)
        except OSError as error:
            raise KVPassError(
                f"The cache in {self.path} could not be cleared: {error}. Delete that folder yourself."
            ) from error

    def _evict(self, target: int, spare: Collection[Path]) -> None:
        files = sorted(self.files())
        self._used = sum(file.size for file in files)
        for file in files:
            if self._used > target and file.path not in spare:
                self.remove(file.path)

    def _read_usage(self) -> int | None:
        """The number stands twice, so that damage shows."""
        try:
            with (self.path / "usage").open("rb") as file:
                first, second = map(int, file.read(64).split())
        except (OSError, ValueError):
            return None
        return first if first == second else None

    @staticmethod
    def _create(path: Path) -> BinaryIO:
        path.unlink(missing_ok=True)
        return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))


def _entries(path: Path | str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(path) as entries:
            return list(entries)
    except FileNotFoundError:
        return []


def _on_disk(size: int) -> int:
    return -(-size // _PAGE) * _PAGE
