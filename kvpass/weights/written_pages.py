"""Asks Linux whether pages of this process have been written to, by whatever code.

From 6.7 on, userfaultfd can write-protect pages so that the first write to each only clears its mark, with no
signal and no handler. PAGEMAP_SCAN reads the marks. The numbers are those of linux/userfaultfd.h and linux/fs.h.
"""

import contextlib
import ctypes
import mmap
import os
import platform
import struct
import threading
import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kvpass.weights.file_stamp import FileStamp

_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1  # needs no privilege, and the kernel's own writes clear marks all the same
_API, _REGISTER, _UNREGISTER, _PAGEMAP_SCAN = 0xC018AA3F, 0xC020AA00, 0x8010AA01, 0xC0606610
_VERSION, _WP_UNPOPULATED, _WP_ASYNC, _MODE_WP = 0xAA, 1 << 13, 1 << 15, 2
_WP_MATCHING, _CHECK_WPASYNC = 1, 2
_WRITTEN, _PRESENT, _SWAPPED = 1 << 1, 1 << 3, 1 << 4
_POPULATE_READ = 22
_LEAST_BYTES = 256 << 10  # fewer are hashed as quickly


class Span(NamedTuple):
    start: int
    end: int


class PageWatch:
    """Covers what whole pages it can of sorted spans of memory: those in `spans`. Safe for several threads."""

    def __init__(self, spans: Sequence[Span], populate: bool) -> None:
        """Unless pages of a file are mapped first, as `populate` does, each later takes a fault of its own."""
        size = mmap.PAGESIZE
        whole = (Span(-(-start // size) * size, end // size * size) for start, end in spans)
        wanted = [span for span in whole if span.end - span.start >= _LEAST_BYTES]
        self.spans: list[Span] = []
        self._files: dict[str, FileStamp] = {}
        self._is_written = False
        if not wanted or (kernel := _kernel()) is None:
            return
        wanted = list(self._private(wanted))
        with _lock:
            # Marking pages again would hide earlier writes from those that watch them too.
            for other in list(_watches):
                if any(_overlapping(wanted, other.spans)):
                    other.is_written()
            self.spans = wanted
            _watches.add(self)  # first, as a watch that is collected meanwhile frees what no other covers
            self.spans = [span for span in wanted if kernel.protect(span, populate)]
        weakref.finalize(self, _unprotect, self.spans).atexit = False

    def is_written(self) -> bool:
        """Since the watch was made. It is also true where that can no longer be told."""
        if self.spans and not self._is_written:
            with _lock:
                is_clean = (kernel := _kernel()) is not None and all(map(kernel.is_clean, self.spans))
                self._is_written |= not (is_clean and all(file.holds() for file in self._files.values()))
        return self._is_written

    def _private(self, spans: list[Span]) -> Iterator[Span]:
        """Those that change only through this process's page tables, or with a file whose times show it."""
        lines = Path("/proc/self/maps").read_bytes().splitlines()
        starts = [int(line.partition(b"-")[0], 16) for line in lines]
        for span in spans:
            mappings = lines[bisect_right(starts, span.start) - 1 : bisect_right(starts, span.end - 1)]
            if all(map(self._is_private, mappings)):
                yield span

    def _is_private(self, mapping: bytes) -> bool:
        _, permissions, _, _, inode, *name = mapping.split(maxsplit=5)
        if not permissions.endswith(b"p") or not int(inode):
            return permissions.endswith(b"p")
        # Until a page of a private mapping is written, it shows what the file holds.
        path = os.fsdecode(name[0])
        stamp = self._files.get(path) or FileStamp(path)
        if stamp.is_reliable and stamp.inode == int(inode):
            self._files[path] = stamp
        return path in self._files


class _Kernel:
    """Raises OSError if this one cannot watch pages, or may not, as under Docker's default rules."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self.descriptors = [os.open("/proc/self/pagemap", os.O_RDONLY)]
        self.descriptors.append(
            self._libc.syscall(_USERFAULTFD[platform.machine()], os.O_CLOEXEC | _USER_MODE_ONLY)
        )
        self._pagemap, self._faults = self.descriptors
        self._found = (ctypes.c_uint64 * 3)()  # a run of pages: its start, its end and its kind
        if self._ioctl(self._faults, _API, _VERSION, _WP_ASYNC | _WP_UNPOPULATED, 0) < 0:
            self.close()
            raise OSError("no asynchronous write protection")

    def protect(self, span: Span, populate: bool = False) -> bool:
        start, size = span.start, span.end - span.start
        if populate:
            self._libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _POPULATE_READ)
        if self._ioctl(self._faults, _REGISTER, start, size, _MODE_WP, 0) < 0:
            return False
        self._ioctl(self._pagemap, _PAGEMAP_SCAN, 96, _WP_MATCHING | _CHECK_WPASYNC, *span, *[0] * 8)
        return self.is_clean(span)

    def unprotect(self, span: Span) -> None:
        self._ioctl(self._faults, _UNREGISTER, span.start, span.end - span.start)

    def is_clean(self, span: Span) -> bool:
        # It asks for the marked pages and not the written ones, among which some kernels omit discarded pages.
        output = 0, ctypes.addressof(self._found), 1, 0
        wanted = _WRITTEN, _WRITTEN, _PRESENT | _SWAPPED, _WRITTEN
        runs = self._ioctl(self._pagemap, _PAGEMAP_SCAN, 96, _CHECK_WPASYNC, *span, *output, *wanted)
        return runs == 1 and (self._found[0], self._found[1]) == span

    def close(self) -> None:
        for descriptor in self.descriptors:
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def _ioctl(self, descriptor: int, request: int, *fields: int) -> int:
        argument = ctypes.create_string_buffer(struct.pack(f"{len(fields)}Q", *fields))
        return self._libc.ioctl(descriptor, ctypes.c_ulong(request), argument)


_lock = threading.RLock()
_watches: weakref.WeakSet[PageWatch] = weakref.WeakSet()


@cache
def _kernel() -> _Kernel | None:
    if platform.system() == "Linux" and platform.machine() in _USERFAULTFD:
        with contextlib.suppress(OSError):
            return _Kernel()
    return None


def _overlapping(spans: list[Span], others: list[Span]) -> Iterator[Span]:
    for span in spans:
        before = bisect_right(others, (span.end, 0))
        if before and others[before - 1].end > span.start:
            yield span


def _unprotect(spans: list[Span]) -> None:
    with _lock:
        shared = {span for watch in list(_watches) for span in _overlapping(spans, watch.spans)}
        for span in set(spans) - shared:
            if kernel := _kernel():
                kernel.unprotect(span)


def _before_fork() -> None:
    _lock.acquire()
    for watch in list(_watches):
        watch.is_written()


def _in_child() -> None:
    """It has none of the marks, and its descriptors would act on the parent."""
    try:
        if _kernel.cache_info().currsize and (inherited := _kernel()):
            inherited.close()
        _kernel.cache_clear()
        for span in {span for watch in list(_watches) for span in watch.spans}:
            if kernel := _kernel():
                kernel.protect(span)
    finally:
        _lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_in_child)
