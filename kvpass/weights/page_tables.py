"""Two ways in which Linux's page tables show a write. Each raises OSError where it cannot be had.

The numbers are from linux/userfaultfd.h, linux/fs.h and the kernel's pagemap.rst.
"""

import contextlib
import ctypes
import mmap
import os
import platform
import struct
from typing import NamedTuple

import numpy as np

from kvpass.weights.threads import on_threads

_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY = 1  # needs no privilege, and the kernel's own writes clear marks all the same
_API, _REGISTER, _UNREGISTER, _PAGEMAP_SCAN = 0xC018AA3F, 0xC020AA00, 0x8010AA01, 0xC0606610
_VERSION, _WP_UNPOPULATED, _WP_ASYNC, _MODE_WP = 0xAA, 1 << 13, 1 << 15, 2
_WP_MATCHING, _CHECK_WPASYNC = 1, 2
_WRITTEN, _PRESENT, _SWAPPED = 1 << 1, 1 << 3, 1 << 4
_POPULATE_READ = 22
_PAGES_AT_ONCE = 1 << 14
# In the highest byte of a pagemap entry.
_HAS_PAGE, _IS_OF_A_FILE = 0b1100_0000, 0b0010_0000


class Span(NamedTuple):
    start: int
    end: int

    def pieces(self, size: int) -> list["Span"]:
        return [Span(first, min(first + size, self.end)) for first in range(self.start, self.end, size)]


def map_pages(span: Span) -> None:
    """As reading them would, but in one call."""
    start, size = ctypes.c_void_p(span.start), ctypes.c_size_t(span.end - span.start)
    ctypes.CDLL(None).madvise(start, size, _POPULATE_READ)


class MarkedPages:
    """userfaultfd write-protects pages so that the first write to each only clears its mark, with no handler.

    It takes Linux 6.7, and Docker's default rules forbid it.
    """

    def __init__(self) -> None:
        if platform.machine() not in _USERFAULTFD:
            raise OSError("no known number for userfaultfd")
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

    def protect(self, span: Span) -> bool:
        start, size = span.start, span.end - span.start
        if self._ioctl(self._faults, _REGISTER, start, size, _MODE_WP, 0) < 0:
            return False
        self._ioctl(self._pagemap, _PAGEMAP_SCAN, 96, _WP_MATCHING | _CHECK_WPASYNC, *span, *[0] * 8)
        return self.is_clean(span)

    def unprotect(self, span: Span) -> None:
        self._ioctl(self._faults, _UNREGISTER, span.start, span.end - span.start)

    def is_clean(self, span: Span) -> bool:
        # It asks for the marked pages, as some kernels omit discarded pages from the written ones.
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


class CopiedPages:
    """A write to a private mapping of a file, as checkpoints are loaded, leaves a copy of the page.

    So it can watch only memory that has never been written.
    """

    def __init__(self) -> None:
        self._pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
        written = np.ones(mmap.PAGESIZE, np.uint8)
        if self.is_clean(Span(written.ctypes.data, written.ctypes.data + mmap.PAGESIZE)):
            self.close()
            raise OSError("the page map shows nothing")

    def protect(self, span: Span) -> bool:
        return self.is_clean(span)

    def unprotect(self, span: Span) -> None:
        pass

    def is_clean(self, span: Span) -> bool:
        return all(on_threads(self._has_no_copies, span.pieces(_PAGES_AT_ONCE * mmap.PAGESIZE)))

    def _has_no_copies(self, span: Span) -> bool:
        first, end = (address // mmap.PAGESIZE for address in span)
        try:
            entries = np.frombuffer(os.pread(self._pagemap, 8 * (end - first), 8 * first), np.uint64)
        except OSError:
            return False
        flags = entries >> np.uint64(56)
        return len(flags) == end - first and not np.any(
            (flags & _HAS_PAGE > 0) & (flags & _IS_OF_A_FILE == 0)
        )

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self._pagemap)
