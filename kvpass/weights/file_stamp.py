"""Tells from a file's times that its bytes are unchanged, where they can tell."""

import os
import signal
import sys
import time

# A file system may round a time to the second, and so give the next write the same one.
_SETTLED_NS, _TICK_S = 10**9, 0.02


class FileStamp:
    def __init__(self, path: str) -> None:
        self._path = path
        self._status = self._current()
        self.inode = self._status and self._status[0]
        self.is_reliable = self._status is not None and hides_writes(path) is False

    def holds(self) -> bool:
        return self._current() == self._status

    def _current(self) -> tuple[int, ...] | None:
        try:
            status = os.stat(self._path)  # noqa: PTH116
        except OSError:
            return None
        return status.st_ino, status.st_dev, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def hides_writes(path: str | os.PathLike[str]) -> bool | None:
    """Whether a write could leave the file's times as they are. None where that cannot be told."""
    try:
        status = os.stat(path)  # noqa: PTH116
        age = time.time_ns() - status.st_ctime_ns
        if age < _SETTLED_NS and not status.st_ctime_ns % _SETTLED_NS:
            return True
        if age < _TICK_S * 1e9:
            time.sleep(_TICK_S)
        # Files in memory or on another machine have no device, and their times lag or stand still.
        return _has_writer(path) if sys.platform == "linux" and os.major(status.st_dev) else None
    except OSError:  # as for another user's file
        return None


def _has_writer(path: str | os.PathLike[str]) -> bool:
    """Through a mapping, a writer moves the times only now and then."""
    import fcntl

    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        try:
            # A lease is refused while there is a writer. Its usual signal would end the process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return True
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False
