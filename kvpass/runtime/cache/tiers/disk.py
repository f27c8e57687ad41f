"""Keeps blocks in a folder, between processes. Any trouble there is one warning and a miss."""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kvpass.runtime.cache.compact.codec import Codec
from kvpass.runtime.cache.index import BlockKey, Entry
from kvpass.runtime.cache.prefix import TOKEN_BYTES, Prefix, Tokens, common_tokens, count_tokens
from kvpass.runtime.cache.tiers import block_file
from kvpass.runtime.cache.tiers.fingerprint import Fingerprint
from kvpass.runtime.cache.tiers.folder import Folder
from kvpass.runtime.cache.tiers.tier import Blocks, Hit, Tier
from kvpass.system import forks
from kvpass.system.prefixes import common_length
from kvpass.system.sizes import format_size

DEFAULT_CAP = 10 << 30
_LOW_FIVE_BITS = b"0123456789abcdefghijklmnopqrstuv" * 8
# Sketches can agree where tokens do not, so a few of the likeliest files are opened.
_CANDIDATES = 4
_NO_TOKEN = b"\xff" * TOKEN_BYTES
_log = logging.getLogger(__name__)


@functools.cache
def _writer() -> ThreadPoolExecutor:
    """Python lets it finish before it exits."""
    return ThreadPoolExecutor(1, thread_name_prefix="kvpass-disk")


forks.around_fork(after_in_child=_writer.cache_clear)


def _wait_for_writer() -> None:
    with contextlib.suppress(RuntimeError):
        _writer().submit(lambda: None).result()


def remove_files(cache_dir: Path, names: Collection[str]) -> None:
    """Those of the tiers with these names. Unlike all else here, it raises."""
    _wait_for_writer()
    Folder(cache_dir, cap=0).clear(tuple(names))


class DiskTier(Tier):
    """With a codec it keeps full blocks only, compact."""

    def __init__(
        self, folder: Folder, fingerprint: Fingerprint, storage: Blocks, codec: Codec | None = None
    ) -> None:
        self.folder = folder
        self.fingerprint = fingerprint
        self.errors = 0
        self._storage = storage
        self._codec = codec
        self._warned: set[object] = set()
        self._writes: dict[Entry, Future[None]] = {}  # the latest to read each
        forks.repair_in_child(self, lambda disk: disk._writes.clear())
        self._is_ours = False
        self.flush()  # an engine that this one replaces may still be writing
        with self._forgiving():
            self._prepare()

    @property
    def name(self) -> str:
        """That its files' names begin with."""
        return self.fingerprint.digest[:4].hex()

    def fetch(self, key: BlockKey) -> Hit | None:
        path = self._path(key.parent, key.tokens, key.sealed)
        with self._forgiving(path):
            if self._is_ours and not self._codec:
                size = self._storage.packed_bytes(key.sealed, count_tokens(key.tokens))
                return Hit(block_file.read(path, key.parent, key.tokens, size), is_from_disk=True)
        return None

    def read_compact(self, key: BlockKey) -> bytes | None:
        path = self._path(key.parent, key.tokens, sealed=False)
        with self._forgiving(path):
            if self._is_ours and self._codec:
                size = block_file.peek_size(path, key.tokens, self._codec.max_bytes)
                return block_file.read(path, key.parent, key.tokens, size).tobytes()
        return None

    def read_result(self, name: bytes) -> bytes | None:
        """What `store_result` was given under this name."""
        parent = self._parent_of_result(name)
        with self._forgiving(path := self._path(parent, _NO_TOKEN, sealed=True)):
            if self._is_ours:
                size = block_file.peek_size(path, _NO_TOKEN, self.folder.cap)
                payload = block_file.read(path, parent, _NO_TOKEN, size).tobytes()
                os.utime(path)
                return payload
        return None

    def store_result(self, name: bytes, payload: bytes) -> None:
        """Something other than KV, as a block of one token that no text has."""
        parent, values = self._parent_of_result(name), np.frombuffer(payload, np.uint8)
        write = functools.partial(block_file.write, parent=parent, tokens=_NO_TOKEN, payload=values)
        path = self._path(parent, _NO_TOKEN, sealed=True)

        def store() -> None:
            with self._forgiving(), self.folder.locked():
                self._is_ours = True
                if not path.exists():
                    self.folder.add(path, block_file.size_of(_NO_TOKEN, len(values)), write, ())

        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            _writer().submit(store)

    def _parent_of_result(self, name: bytes) -> Prefix:
        return Prefix.empty(self.fingerprint.digest, name)

    def nearest(self, key: BlockKey, more_than: int) -> Tokens | None:
        parent, tokens = key.parent, key.tokens
        if not self._is_ours or self._codec or more_than == count_tokens(tokens):
            return None
        ours, found = _sketch(tokens), []
        likeness = {
            path: common_length(sketch, ours)
            for path, sketch in self._children(parent, ours[: more_than + 1])
        }
        for path in sorted(likeness, key=likeness.__getitem__)[-_CANDIDATES:]:
            with self._forgiving(path):
                found.append(self._tokens_in(path, parent, sealed=False))
        best = max(found, key=lambda theirs: common_tokens(theirs, tokens), default=b"")
        return best if common_tokens(best, tokens) > more_than else None

    def has(self, key: BlockKey) -> bool:
        with self._forgiving():
            return self._is_ours and self._path(key.parent, key.tokens, key.sealed).exists()
        return False

    def texts(self, root: Prefix) -> Iterator[list[Tokens]]:
        unread = [(root, list[Tokens]())] if self._is_ours else []
        while unread:
            (parent, text), known = unread.pop(), len(unread)
            for path, sketch in sorted(self._children(parent, "")):
                with self._forgiving(path):
                    tokens = self._tokens_in(path, parent, sealed=not sketch)
                    unread.append((parent.then(tokens), [*text, tokens]))
            if text and len(unread) == known:
                yield text

    def _tokens_in(self, path: Path, parent: Prefix, sealed: bool) -> Tokens:
        if self._path(parent, tokens := block_file.peek_tokens(path), sealed) != path:
            raise block_file.UnusableFile("is damaged, or holds another text")
        return tokens

    def offer(self, entry: Entry) -> None:
        # A block behind a window may leave before its text has ended.
        if entry.holders and entry.place:
            self.store([entry])

    def store(self, chain: Sequence[Entry]) -> None:
        """In the background. Without a codec its files are exact, so what a lossy tier gave stays out."""
        if not (
            chain := [entry for entry in chain if (entry.place if self._codec else not entry.is_restored)]
        ):
            return
        try:
            job = _writer().submit(self._store, list(chain))
        except RuntimeError:  # the interpreter is exiting
            self._store(chain)
        else:
            self._writes |= dict.fromkeys(chain, job)

    def wait_for(self, entry: Entry) -> None:
        if job := self._writes.get(entry):
            job.exception()
        self._writes.pop(entry, None)

    def reset(self) -> None:
        for entry in list(self._writes):
            self.wait_for(entry)

    def flush(self) -> None:
        _wait_for_writer()

    def stats(self) -> dict[str, int]:
        used = 0
        with self._forgiving():
            used = sum(file.size for file in self.folder.files())
        return {"disk_bytes": used, "disk_limit": self.folder.cap, "disk_errors": self.errors}

    def _prepare(self) -> None:
        self.folder.prepare()
        self._is_ours = True

    def _store(self, chain: Sequence[Entry]) -> None:
        with self._forgiving():
            paths = [self._path(entry.parent, entry.tokens, entry.sealed) for entry in chain]
            # KV from edited weights must not reach other processes under the old weights' name.
            is_new = not all(path.exists() for path in paths)
            if is_new and not self.fingerprint.still_holds():
                return
            with self.folder.locked():
                self._is_ours = True
                self._store_locked(dict(zip(paths, chain, strict=True)), is_new)

    def _store_locked(self, chain: dict[Path, Entry], may_write: bool) -> None:
        now, has_siblings = time.time_ns(), True
        for depth, (path, entry) in enumerate(chain.items()):
            if not path.exists():
                replaces = entry.replaces_beginnings and not (entry.sealed or self._codec)
                if may_write and has_siblings and replaces:
                    self._remove_beginnings(entry)
                has_siblings = False  # what follows a new block is new too
                if not (may_write and entry.is_whole and self._write(path, entry, chain)):
                    return
            # The oldest files are evicted first, so each is made a little older than its parent.
            os.utime(path, ns=(now - 1000 * depth,) * 2)

    def _write(self, path: Path, entry: Entry, spare: Collection[Path]) -> bool:
        if self._codec is None:
            payload = self._storage.pack(entry.blocks, entry.sealed, count_tokens(entry.tokens))
        elif not len(payload := np.frombuffer(self._codec.encode(entry) or b"", np.uint8)):
            return False
        size = block_file.size_of(entry.tokens, len(payload))
        if not self.folder.could_hold(size):
            self._warn("cap", f"cache_disk is too small for a block of {format_size(size)}. Raise it")
        write = functools.partial(block_file.write, parent=entry.parent, tokens=entry.tokens, payload=payload)
        return self.folder.add(path, size, write, spare)

    def _remove_beginnings(self, entry: Entry) -> None:
        ours = _sketch(entry.tokens)
        for path, sketch in self._children(entry.parent, ours[0]):
            if len(sketch) < len(ours) and ours.startswith(sketch):
                with self._forgiving():
                    if entry.tokens.startswith(block_file.peek_tokens(path)):
                        self.folder.remove(path)

    def _children(self, parent: Prefix, sketch_start: str) -> list[tuple[Path, str]]:
        bucket, start = self._family(parent)
        with self._forgiving():
            names = self.folder.names_in(bucket, start + sketch_start)
            return [(bucket / name, name.split("-")[2]) for name in names]
        return []

    def _family(self, parent: Prefix) -> tuple[Path, str]:
        return self.folder.path / parent.address[:1].hex(), f"{self.name}-{parent.address[:8].hex()}-"

    def _path(self, parent: Prefix, tokens: Tokens, sealed: bool) -> Path:
        bucket, start = self._family(parent)
        sketch = "" if sealed or self._codec else _sketch(tokens)
        return bucket / f"{start}{sketch}-{parent.then(tokens).address.hex()}.kv"

    @contextlib.contextmanager
    def _forgiving(self, reading: Path | None = None) -> Iterator[None]:
        try:
            yield
        except block_file.UnusableFile as error:
            if reading:
                self._warn(str(error), f"{reading} {error}, so its KV is computed again")
                with contextlib.suppress(OSError):
                    reading.unlink()  # so that a good one takes its place
        except Exception as error:  # nothing else would ever see the background thread's
            if not (reading and isinstance(error, FileNotFoundError)):
                cause = getattr(error, "errno", None) or type(error)
                self._warn(cause, f"{self.folder.path} failed ({error}), so KV may be computed again")

    def _warn(self, cause: object, message: str) -> None:
        self.errors += 1
        if cause not in self._warned and len(self._warned) < 20:
            self._warned.add(cause)
            _log.warning("kvpass: %s.", message)


def _sketch(tokens: Tokens) -> str:
    """A character for each token, so that a file's name shows how its tokens begin."""
    return tokens[::TOKEN_BYTES].translate(_LOW_FIVE_BITS).decode()
