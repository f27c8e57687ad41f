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
        self.is_reliable = self._status is not None and self._next_write_will_show(
            self._status[1], self._status[-1]
        )

    def holds(self) -> bool:
        return self._current() == self._status

    def _current(self) -> tuple[int, ...] | None:
        try:
            status = os.stat(self._path)  # noqa: PTH116
        except OSError:
            return None
        return status.st_ino, status.st_dev, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _next_write_will_show(self, device: int, changed_ns: int) -> bool:
        """Not if a writer has it open, as through a mapping it moves the times only now and then."""
        age = time.time_ns() - changed_ns
        if age < _SETTLED_NS and not changed_ns % _SETTLED_NS:
            return False
        if age < _TICK_S * 1e9:
            time.sleep(_TICK_S)
        # Files in memory or on another machine have no device, and their times lag or stand still.
        return os.major(device) != 0 and has_writer(self._path) is False


def has_writer(path: str | os.PathLike[str]) -> bool | None:
    """None where that cannot be told, as for another user's file."""
    if sys.platform != "linux":
        return None
    import fcntl

    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            # A lease is refused while there is a writer. Its usual signal would end the process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            return False
    except BlockingIOError:
        # A network file system refuses leases in the same way.
        return True if os.major(os.stat(path).st_dev) else None  # noqa: PTH116
    except OSError:
        return None
