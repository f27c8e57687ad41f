"""The tree of cached texts: who holds each block of them, which leaves next, and what was evicted lately."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sortedcontainers import SortedDict

from kvpass.runtime.cache.eviction import EvictionOrder
from kvpass.runtime.cache.prefix import Prefix, Tokens, common_tokens

# How many evicted blocks' tokens are remembered, so that a report can say why reuse stopped.
MAX_GHOSTS = 4096
_EXACT, _SEALED, _GHOST = b"e", b"s", b"g"


class Place(NamedTuple):
    """Where a block begins: in its text, and in the position table."""

    position: int
    table_row: int

    def later(self, tokens: int) -> "Place":
        return Place(self.position + tokens, self.table_row + tokens)


class BlockKey(NamedTuple):
    parent: Prefix
    tokens: Tokens
    sealed: bool = False
    place: Place | None = None  # only if it is full, and a look-up can find it


@dataclass(eq=False, slots=True)
class Entry:
    """Tokens whose KV no one writes to any more. Only a text's last may have fewer than BLOCK_SIZE."""

    parent: Prefix
    tokens: Tokens
    sealed: bool
    place: Place | None
    prefix: Prefix  # the parent's, then the tokens
    blocks: list[int]  # in each state group, or the null block where that has evicted its own
    is_restored: bool = False  # it came from a lossy tier, or follows a block that did
    uses: int = 0
    warmed: bool = False  # the end of a text that many prompts are expected to begin with
    replaces_beginnings: bool = True  # shorter entries that it begins with are dropped for it
    holders: int = 1  # requests and pins; whoever holds an entry holds all those before it

    @property
    def is_whole(self) -> bool:
        return all(self.blocks)

    def count_use(self, parent: "Entry | None") -> None:
        # Never more than its parent, which must outlast it.
        self.uses = min(self.uses + 1, parent.uses) if parent else self.uses + 1


class PrefixIndex:
    def __init__(self) -> None:
        self.reset(())

    def reset(self, entries: Iterable[Entry]) -> None:
        """Keeps just these entries, parents first, and has no one hold them."""
        self._by_address = {entry.prefix.address: entry for entry in entries}
        # Among siblings in sorted order, the longest match is next to where the tokens would go.
        self._siblings = SortedDict({_sibling_key(entry): entry for entry in self})
        self._ghosts: deque[bytes] = deque()
        # An idle entry, or with a group's number just its block of that group.
        self.idle: EvictionOrder[tuple[Entry, int | None]] = EvictionOrder()
        for entry in reversed(self._by_address.values()):
            entry.holders = 1
            self.let_go([entry])

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._by_address.values())

    def __contains__(self, entry: Entry) -> bool:
        return self._by_address.get(entry.prefix.address) is entry

    def find(self, parent: Prefix, tokens: Tokens) -> Entry | None:
        entry = self._by_address.get(parent.then(tokens).address)
        return entry if entry and entry.parent == parent and entry.tokens == tokens else None

    def nearest(self, parent: Prefix, tokens: Tokens, sealed: bool = False) -> Entry | None:
        """The child that begins with the most of these tokens. One that is whole goes first."""

        def worth(entry: Entry) -> tuple[int, int, int]:
            common = common_tokens(entry.tokens, tokens)
            return common * entry.is_whole, common, entry.uses

        siblings = self._beside(parent.address + (_SEALED if sealed else _EXACT), tokens)
        entries = [entry for key in siblings if (entry := self._siblings[key]).parent == parent]
        return max(entries, key=worth, default=None)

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

    def add(self, key: BlockKey, blocks: list[int]) -> Entry | None:
        """An idle entry, unless another text has its address."""
        entry = Entry(*key, key.parent.then(key.tokens), blocks)
        if self._by_address.setdefault(entry.prefix.address, entry) is not entry:
            return None
        self._siblings[_sibling_key(entry)] = entry
        self.let_go([entry])
        return entry

    def remove(self, entry: Entry, is_evicted: bool = False) -> None:
        del self._by_address[entry.prefix.address], self._siblings[_sibling_key(entry)]
        self.idle.remove((entry, None))
        if is_evicted and (ghost := entry.parent.address + _GHOST + entry.tokens) not in self._siblings:
            self._siblings[ghost] = None
            self._ghosts.append(ghost)
        if len(self._ghosts) > MAX_GHOSTS:
            del self._siblings[self._ghosts.popleft()]

    def next_to_evict(self) -> tuple[Entry, int | None]:
        """What is least worth keeping. A whole entry is always a leaf."""
        return self.idle.next_to_leave()

    def hold(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if entry.holders == 0:
                self.idle.remove((entry, None))
            entry.holders += 1

    def let_go(self, entries: Sequence[Entry]) -> None:
        for entry in reversed(entries):
            entry.holders -= 1
            if entry.holders == 0:
                self.idle.add((entry, None), entry.uses)

    def _beside(self, family: bytes, tokens: Tokens) -> list[bytes]:
        at = self._siblings.bisect_left(family + tokens)
        return [key for key in self._siblings.islice(max(0, at - 1), at + 1) if key.startswith(family)]


def _sibling_key(entry: Entry) -> bytes:
    return entry.parent.address + (_SEALED if entry.sealed else _EXACT) + entry.tokens
