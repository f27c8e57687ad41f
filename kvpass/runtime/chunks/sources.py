"""Finds cached text at any offset of a prompt. The KV itself stays in the prefix cache and its tiers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache.index import BlockKey, PrefixIndex
from kvpass.runtime.cache.prefix import Salt, count_tokens

# A shorter match saves little once its seam is repaired.
MIN_MATCH = 32
# A text's first tokens become its attention sink. They are thrown away, so that no chunk brings one along.
SINK_TOKENS = 4
# A place is an anchor by the hash of the tokens that follow it, so the same text has them at any offset.
_HASHED_TOKENS, _ONE_ANCHOR_IN = 8, 4
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_MAX_SOURCES = 4  # of one anchor
_MIN_PRUNED = 1 << 16  # tokens
_NOT_LENT = -1


@dataclass(frozen=True, eq=False)
class CachedText:
    """A text whose request has ended. Its blocks may be lost, from the last one back."""

    keys: list[BlockKey]
    # Those that it borrowed itself are not lent, as errors would grow with every copy.
    tokens: np.ndarray


class _Place(NamedTuple):
    source: CachedText
    position: int

    @property
    def key(self) -> BlockKey:
        return self.source.keys[self.position // BLOCK_SIZE]


class Match(NamedTuple):
    """A prompt has at these positions what the source has `shift` positions later."""

    source: CachedText
    positions: range
    shift: int

    @property
    def there(self) -> range:
        return range(self.positions.start + self.shift, self.positions.stop + self.shift)


class Sources:
    def __init__(self, index: PrefixIndex, is_in_a_tier: Callable[[BlockKey], bool]) -> None:
        self._index, self._is_in_a_tier = index, is_in_a_tier
        self.clear()

    def clear(self) -> None:
        self._anchors: dict[tuple[Salt, int], list[_Place]] = {}
        self._added_tokens, self._prune_at = 0, _MIN_PRUNED
        self._lengths: dict[CachedText, int] = {}  # as `_cached` has found them, within one call

    def add(
        self, salt: Salt, keys: list[BlockKey], borrowed: Sequence[range] = (), length: int | None = None
    ) -> None:
        tokens = np.frombuffer(b"".join(key.tokens for key in keys), "<u4")[:length].astype(np.int64)
        for run in (range(SINK_TOKENS), *borrowed):
            tokens[run.start : run.stop] = _NOT_LENT
        source, self._lengths = CachedText(keys, tokens), {}
        for position, anchor in _anchors_of(tokens):
            new = _Place(source, position)
            older = [old for old in self._live(self._anchors.get((salt, anchor), ())) if old.key != new.key]
            if len(older) >= _MAX_SOURCES:
                older.sort(key=self._is_idle)  # pinned ones stay longest
            self._anchors[salt, anchor] = [new, *older[: _MAX_SOURCES - 1]]
        self._added_tokens += len(tokens)
        if self._added_tokens > self._prune_at:
            self._prune()

    def matches(self, salt: Salt, text: Sequence[int], start: int) -> list[Match]:
        """From the position `start` on, in order."""
        found = list[Match]()
        for best in sorted(self._candidates(salt, text, start), key=lambda match: match.positions.start):
            if found and best.positions.stop <= found[-1].positions.stop:
                continue
            # A short match on text that several documents share gives way to the document's own.
            earlier = [match for match in found if match.positions.start < best.positions.start]
            first = max([best.positions.start, *(match.positions.stop for match in earlier[-1:])])
            if best.positions.stop - first >= MIN_MATCH:
                found = [*earlier, best._replace(positions=range(first, best.positions.stop))]
        return found

    def _candidates(self, salt: Salt, text: Sequence[int], start: int) -> Iterator[Match]:
        """The rarest anchors go first. One finds its whole document, and the common ones need no trial."""
        tokens, is_covered, self._lengths = np.array(text, np.int64), np.zeros(len(text), bool), {}
        anchors = (
            (start + place, self._anchors.get((salt, key))) for place, key in _anchors_of(tokens[start:])
        )
        for _, place, known in sorted((len(known), place, known) for place, known in anchors if known):
            if not is_covered[place] and (live := self._live(known)):
                extended = (self._extended(tokens, start, place, theirs) for theirs in live)
                best = max(extended, key=lambda match: len(match.positions))
                is_covered[best.positions.start : best.positions.stop] = True
                yield best

    def _extended(self, tokens: np.ndarray, start: int, place: int, known: _Place) -> Match:
        source, there = known
        theirs = source.tokens[: self._cached(source)]
        before = _common(tokens[start:place][::-1], theirs[:there][::-1])
        return Match(
            source, range(place - before, place + _common(tokens[place:], theirs[there:])), there - place
        )

    def _live(self, places: Iterable[_Place]) -> list[_Place]:
        return [place for place in places if place.position < self._cached(place.source)]

    def _is_idle(self, place: _Place) -> bool:
        entry = self._index.find(place.key.parent, place.key.tokens)
        return not (entry and entry.holders)

    def _cached(self, source: CachedText) -> int:
        """How many of its tokens still have their KV."""
        if source not in self._lengths:
            keys = source.keys
            while keys and not (self._index.find(*keys[-1][:2]) or self._is_in_a_tier(keys[-1])):
                keys.pop()
            length = (len(keys) - 1) * BLOCK_SIZE + count_tokens(keys[-1].tokens) if keys else 0
            self._lengths[source] = min(length, len(source.tokens))
        return self._lengths[source]

    def _prune(self) -> None:
        self._anchors = {key: live for key, places in self._anchors.items() if (live := self._live(places))}
        self._added_tokens, self._prune_at = 0, max(_MIN_PRUNED, _ONE_ANCHOR_IN * len(self._anchors))
        self._lengths = {}


def _anchors_of(tokens: np.ndarray) -> list[tuple[int, int]]:
    """Each one's place and hash."""
    count = max(0, len(tokens) - _HASHED_TOKENS + 1)
    hashes, is_lent = np.zeros(count, np.uint64), np.ones(count, bool)
    for offset in range(_HASHED_TOKENS):
        hashes = (hashes + tokens[offset : offset + count].astype(np.uint64)) * _MULTIPLIER
        is_lent &= tokens[offset : offset + count] != _NOT_LENT
    places = np.flatnonzero(is_lent & (hashes >> np.uint64(32) < (1 << 32) // _ONE_ANCHOR_IN))
    return list(zip(places.tolist(), hashes[places].tolist(), strict=True))


def _common(first: np.ndarray, second: np.ndarray) -> int:
    """How many tokens the two begin with alike, in time proportional to that."""
    start, length = 0, min(len(first), len(second))
    while start < length:
        end = min(length, 2 * start + MIN_MATCH)
        if len(differing := np.flatnonzero(first[start:end] != second[start:end])):
            return start + int(differing[0])
        start = end
    return length
