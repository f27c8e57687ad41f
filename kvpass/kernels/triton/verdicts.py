"""What trials have shown on a device, for this process and later ones. See docs/reference/formats.md."""

import logging
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import torch
import xxhash

from kvpass.kernels.triton.cuda_graph import driver_version
from kvpass.kernels.triton.target import Target
from kvpass.system import home

MAX_FILES = 4096
PASSED, FATAL = b"passed", b"fatal"  # a fatal kernel leaves its process without the GPU

_log = logging.getLogger(__name__)


class Verdicts:
    """A kernel that only failed is tried again by the next model, so that each gets its warning."""

    def __init__(self, subject: str | None = None) -> None:
        """`subject` is all that they depend on besides their keys. Without one, none is stored."""
        self._subject = subject
        self.known: dict[Hashable, bytes] = {}

    def of(self, key: Hashable) -> bytes | None:
        if (verdict := self.known.get(key)) is None and self._subject:
            try:
                with (path := self._path(key)).open("rb") as file:
                    verdict = file.read(16)
            except OSError:
                return None
            if verdict not in (PASSED, FATAL):
                return None
            self.known[key] = verdict
            home.mark_used(path)
        return verdict

    def add(self, key: Hashable, verdict: bytes) -> None:
        self.known[key] = verdict
        try:
            if self._subject:
                home.store(self._path(key), [verdict], max_files=MAX_FILES)
        except OSError as error:
            _log.debug("A verdict was not stored: %s", error)

    def _path(self, key: Hashable) -> Path:
        return (
            home.folder("trials") / f"{xxhash.xxh3_128_hexdigest(repr((self._subject, key)).encode())}.trial"
        )


_afresh: ContextVar[Verdicts | None] = ContextVar("afresh", default=None)


@contextmanager
def retrying() -> Iterator[dict[Hashable, bytes]]:
    """Programs that are made meanwhile know no earlier verdict. It yields theirs."""
    token = _afresh.set(verdicts := Verdicts())
    try:
        yield verdicts.known
    finally:
        _afresh.reset(token)


def verdicts_for(target: Target) -> Verdicts:
    """Of the current device. In the interpreter each program has its own."""
    return _afresh.get() or (_stored(torch.cuda.current_device()) if target.capability else Verdicts())


@cache
def _stored(index: int) -> Verdicts:
    """A key has the kernels' hashes, which cover Triton's version but not our launches' code."""
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return Verdicts(
        f"{torch.cuda.get_device_name(index)} {driver_version()} {xxhash.xxh3_128_hexdigest(code)}"
    )
