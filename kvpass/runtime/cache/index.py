"""Which block holds which text, who is using it, and what was evicted lately."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sortedcontainers import SortedDict

from kvpass.runtime.cache.eviction import EvictionOrder
from kvpass.runtime.cache.pool import Block
from kvpass.runtime.cache.prefix import Prefix, Tokens, common_tokens

# How many evicted blocks' tokens are remembered, so that a report can say why reuse stopped.
MOST_GHOSTS = 4096
_EXACT, _SEALED, _GHOST = b"e", b"s", b"g"


class Place(NamedTuple):
    """Where a block lies in its text."""

    start: int
    is_long: bool  # its text takes the second position table


@dataclass(eq=False, slots=True)
class Entry:
    """A block that no one writes to any more. Only a text's last may have fewer than BLOCK_SIZE tokens."""

    parent: Prefix
    tokens: Tokens
    prefix: Prefix  # the parent's, then the tokens
    block: Block
    place: Place | None = None  # only if it is full, and a look-up can find it
    is_restored: bool = False  # it was compact once, or follows a block that was
    uses: int = 0
    warmed: bool = False  # the end of a text that many prompts are expected to begin with
    replaces_beginnings: bool = True  # shorter entries that it begins with are dropped for it
    holders: int = 0  # requests and pins; whoever holds an entry holds all those before it


class PrefixIndex:
    def __init__(self, block_bytes: dict[bool, int]) -> None:
        self._block_bytes = block_bytes
        self._by_address: dict[bytes, Entry] = {}
        self.reset(())

    def reset(self, entries: Iterable[Entry]) -> None:
        """Lists just these entries, parents first, and has no one hold them."""
        self._by_address = {entry.prefix.address: entry for entry in entries}
        # Among siblings in sorted order, the longest match is next to where the tokens would go.
        self._siblings = SortedDict({_sibling_key(entry): entry for entry in self})
        self._ghosts: deque[bytes] = deque()
        self._idle: EvictionOrder[Entry] = EvictionOrder()
        self.idle_bytes = 0
        for entry in reversed(self._by_address.values()):
            entry.holders = 1
            self.release([entry])

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._by_address.values())

    def find(self, parent: Prefix, tokens: Tokens) -> Entry | None:
        entry = self._by_address.get(parent.then(tokens).address)
        return entry if entry and entry.parent == parent and entry.tokens == tokens else None

    def lists(self, entry: Entry) -> bool:
        return self._by_address.get(entry.prefix.address) is entry

    def nearest(self, parent: Prefix, tokens: Tokens, sealed: bool = False) -> Entry | None:
        """The child that begins with the most of these tokens."""
        siblings = self._beside(parent.address + (_SEALED if sealed else _EXACT), tokens)
        entries = [entry for key in siblings if (entry := self._siblings[key]).parent == parent]
        return max(entries, key=lambda entry: (common_tokens(entry.tokens, tokens), entry.uses), default=None)

    def beginnings(self, parent: Prefix, tokens: Tokens) -> Iterator[Entry]:
        """Children that are mere beginnings of these tokens. They may be removed on the way."""
        family = parent.address + _EXACT
        while (at := self._siblings.bisect_left(family + tokens)) > 0:
            key, entry = self._siblings.peekitem(at - 1)
            if not (key.startswith(family) and entry.parent == parent and tokens.startswith(entry.tokens)):
                return
            tokens = entry.tokens
            yield entry

    def evicted_tokens(self, parent: Prefix, tokens: Tokens) -> int:
        """How many of these tokens an evicted child began with."""
        family = parent.address + _GHOST
        ghosts = self._beside(family, tokens)
        return max((common_tokens(key[len(family) :], tokens) for key in ghosts), default=0)

    def add(
        self,
        parent: Prefix,
        tokens: Tokens,
        block: Block,
        place: Place | None = None,
        is_restored: bool = False,
    ) -> Entry | None:
        """Lists an idle entry, unless another text has its address."""
        entry = Entry(parent, tokens, parent.then(tokens), block, place, is_restored, holders=1)
        if self._by_address.setdefault(entry.prefix.address, entry) is not entry:
            return None
        self._siblings[_sibling_key(entry)] = entry
        self.release([entry])
        return entry

    def remove(self, entry: Entry) -> None:
        del self._by_address[entry.prefix.address], self._siblings[_sibling_key(entry)]
        self._idle.remove(entry)
        self.idle_bytes -= self._block_bytes[entry.block.sealed]

    def evict(self) -> Entry:
        """Removes the idle entry that is least worth keeping, which is always a leaf."""
        entry = self._idle.next_to_leave()
        self.remove(entry)
        if (ghost := entry.parent.address + _GHOST + entry.tokens) not in self._siblings:
            self._siblings[ghost] = None
            self._ghosts.append(ghost)
        if len(self._ghosts) > MOST_GHOSTS:
            del self._siblings[self._ghosts.popleft()]
        return entry

    def hold(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if entry.holders == 0:
                self._idle.remove(entry)
                self.idle_bytes -= self._block_bytes[entry.block.sealed]
            entry.holders += 1

    def release(self, entries: Sequence[Entry]) -> None:
        for entry in reversed(entries):
            entry.holders -= 1
            if entry.holders == 0:
                self._idle.add(entry, entry.uses)
                self.idle_bytes += self._block_bytes[entry.block.sealed]

    def _beside(self, family: bytes, tokens: Tokens) -> list[bytes]:
        at = self._siblings.bisect_left(family + tokens)
        return [key for key in self._siblings.islice(max(0, at - 1), at + 1) if key.startswith(family)]


def _sibling_key(entry: Entry) -> bytes:
    return entry.parent.address + (_SEALED if entry.block.sealed else _EXACT) + entry.tokens
