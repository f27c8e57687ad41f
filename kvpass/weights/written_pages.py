"""Asks Linux whether pages of this process have been written to, by whatever code."""

import contextlib
import mmap
import os
import platform
import threading
import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import torch

from kvpass.system import forks
from kvpass.system.sizes import free_memory
from kvpass.weights.file_stamp import FileStamp
from kvpass.weights.page_tables import CopiedPages, MarkedPages, Span, map_pages
from kvpass.weights.threads import on_threads

_WAYS: tuple[type[MarkedPages | CopiedPages], ...] = (MarkedPages, CopiedPages)
_MAPPED_AT_ONCE = 32 << 20
_MIN_BYTES = 256 << 10  # fewer are hashed as quickly


class PageWatch:
    """Covers what whole pages it can of sorted spans: those in `spans`. Safe for several threads."""

    def __init__(self, spans: Sequence[Span]) -> None:
        size = mmap.PAGESIZE
        whole = (Span(-(-start // size) * size, end // size * size) for start, end in spans)
        wanted = [span for span in whole if span.end - span.start >= _MIN_BYTES]
        self.spans: list[Span] = []
        self._files: dict[str, FileStamp] = {}
        self._is_written = False
        if not wanted or (tables := _page_tables()) is None:
            return
        wanted = list(self._private(wanted))
        # Unless a file's pages are mapped first, each takes a fault of its own.
        if self._files and sum(end - start for start, end in spans) < free_memory(torch.device("cpu")):
            on_threads(map_pages, [piece for span in wanted for piece in span.pieces(_MAPPED_AT_ONCE)])
        with _lock:
            # Marking pages again would hide earlier writes from those that watch them too.
            for other in list(_watches):
                if any(_overlapping(wanted, other.spans)):
                    other.is_written()
            self.spans = wanted
            _watches.add(self)  # first, as a watch that is collected meanwhile frees what no other covers
            self.spans = [span for span in wanted if tables.protect(span)]
        weakref.finalize(self, _unprotect, self.spans).atexit = False

    def is_written(self) -> bool:
        """Since the watch was made. It is also true where that can no longer be told."""
        if self.spans and not self._is_written:
            with _lock:
                is_clean = (tables := _page_tables()) is not None and all(map(tables.is_clean, self.spans))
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


_lock = threading.RLock()
_watches: weakref.WeakSet[PageWatch] = weakref.WeakSet()


@cache
def _page_tables() -> MarkedPages | CopiedPages | None:
    for way in _WAYS if platform.system() == "Linux" else ():
        with contextlib.suppress(OSError):
            return way()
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
            if tables := _page_tables():
                tables.unprotect(span)


def _before_fork() -> None:
    _lock.acquire()
    for watch in list(_watches):
        watch.is_written()


def _in_child() -> None:
    """It has none of the marks, and its descriptors would act on the parent."""
    try:
        if _page_tables.cache_info().currsize and (inherited := _page_tables()):
            inherited.close()
        _page_tables.cache_clear()
        for span in {span for watch in list(_watches) for span in watch.spans}:
            if tables := _page_tables():
                tables.protect(span)
    finally:
        _lock.release()


forks.around_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_in_child)
