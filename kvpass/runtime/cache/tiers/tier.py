"""A tier is offered blocks, and is asked for them. Its caller holds the engine's lock."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from kvpass.runtime.cache.index import BlockKey, Entry
from kvpass.runtime.cache.prefix import Prefix, Tokens
from kvpass.runtime.cache.storage import Payload


class Blocks(Protocol):
    """What a tier reads of a `KVStorage`, or of a `StateStorage`."""

    def rows(self, blocks: Sequence[int], sealed: bool) -> list[Tensor]: ...

    def pack(self, blocks: Sequence[int], sealed: bool, tokens: int) -> np.ndarray: ...

    def packed_bytes(self, sealed: bool, tokens: int) -> int: ...


class Hit(NamedTuple):
    payload: Payload  # for `KVStorage.unpack`
    is_from_disk: bool = False
    is_lossy: bool = False


class Tier:
    """It keeps nothing. A subclass overrides `offer` or `store`, and `fetch`."""

    charged_bytes = 0  # what it holds of `cache_memory`

    def offer(self, entry: Entry) -> None:
        """The entry is about to be evicted. `KVStorage.pack` gives its bytes, until this returns."""

    def store(self, chain: Sequence[Entry]) -> None:
        """A request has left this text. Its entries' blocks stay as they are until `wait_for` returns.

        An entry that is not `is_whole` has lost a block behind a window, and must not be kept.
        """

    def fetch(self, key: BlockKey) -> Hit | None:
        """The block of these very tokens."""
        return None

    def fetch_run(self, keys: Iterable[BlockKey]) -> Iterator[Hit]:
        """Full blocks that follow one another, up to the first that it lacks."""
        for key in keys:
            if (hit := self.fetch(key)) is None:
                return
            yield hit

    def nearest(self, key: BlockKey, more_than: int) -> Tokens | None:
        """The tokens of the exact block that begins with the most of the key's, if more than given."""
        return None

    def has(self, key: BlockKey) -> bool:
        """Whether `fetch_run` is likely to give it. It reads no payload."""
        return False

    def texts(self, root: Prefix) -> Iterator[list[Tokens]]:
        """The blocks' tokens of each text under this root that may have come from another process."""
        return iter(())

    def wait_for(self, entry: Entry) -> None:
        """One of the entry's blocks is about to be freed."""

    def shrink(self, limit_bytes: int, must: bool) -> bool:
        """The cache needs room. Returns whether it has lowered `charged_bytes`."""
        return False

    def reset(self) -> None:
        """Forgets what it holds in memory, whatever state an interrupted call has left that in."""

    def stats(self) -> dict[str, int]:
        """Its fields of `CacheStats`. Any thread may ask, without the lock."""
        return {}
