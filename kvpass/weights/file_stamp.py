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
        self.is_reliable = self._status is not None and self._next_write_will_show(self._status[-1])

    def holds(self) -> bool:
        return self._current() == self._status

    def _current(self) -> tuple[int, ...] | None:
        try:
            status = os.stat(self._path)  # noqa: PTH116
        except OSError:
            return None
        return status.st_ino, status.st_dev, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _next_write_will_show(self, changed_ns: int) -> bool:
        """Not if a writer has it open, as through a mapping it moves the times only now and then."""
        if sys.platform != "linux":
            return False
        import fcntl

        age = time.time_ns() - changed_ns
        if age < _SETTLED_NS and not changed_ns % _SETTLED_NS:
            return False
        if age < _TICK_S * 1e9:
            time.sleep(_TICK_S)
        try:
            with open(self._path, "rb", buffering=0) as file:  # noqa: PTH123
                # A lease is refused while there is a writer. Its usual signal would end the process.
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
                # Files in memory or on another machine have no device, and their times lag or stand still.
                return os.major(os.fstat(file.fileno()).st_dev) != 0
        except OSError:
            return False
