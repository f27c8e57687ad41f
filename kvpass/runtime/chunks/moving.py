"""Copies a source's KV, from memory or from a tier, to its place in a prompt."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile

from kvpass.kernels.step import BLOCK_SIZE, blocks_for
from kvpass.runtime.cache.budget import Shortage
from kvpass.runtime.cache.index import BlockKey, Entry
from kvpass.runtime.cache.lookup import Lookup
from kvpass.runtime.cache.pool import NULL_BLOCK
from kvpass.runtime.cache.prefix import count_tokens
from kvpass.runtime.cache.storage import BlockTable
from kvpass.runtime.cache.tiers.tier import Hit
from kvpass.runtime.chunks.sources import Match
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.request import Request
from kvpass.runtime.rotation import rotations_of

# A block of each group, and whether they are sealed.
_Blocks = tuple[Sequence[int], bool]


class Mover:
    """Raises Unsupported for a model whose keys cannot be moved."""

    def __init__(self, lookup: Lookup, decoder: Decoder) -> None:
        self._lookup, self._cache, self._decoder = lookup, lookup.cache, decoder
        self._rotations = rotations_of(decoder.plan)

    def entries_of(self, match: Match) -> list[Entry]:
        """Those in memory, from the source's beginning up to the match's end."""
        keys = match.source.keys[: blocks_for(match.there.stop)]
        found = (self._cache.index.find(key.parent, key.tokens) for key in keys)
        return list(filter(None, takewhile(bool, found)))

    def move(self, request: Request, match: Match) -> list[Hit] | None:
        """Returns what tiers gave, without the payloads. None if the source is gone, or has no room."""
        cache, entries = self._cache, self.entries_of(match)
        first, end = match.there.start // BLOCK_SIZE, blocks_for(match.there.stop)
        blocks: list[_Blocks] = [(entry.blocks, entry.sealed) for entry in entries[first:]]
        missing, hits = match.source.keys[first + len(blocks) : end], list[Hit]()
        # What a tier gives passes through this one's blocks.
        cache.attach(spare := Request([], shared_tokens=0))
        with cache.holding(entries), suppress(Shortage):
            cache.allocate(spare, (len(missing) + 1) * BLOCK_SIZE * bool(missing))
            for index, (key, hit) in enumerate(zip(missing, self._fetch(missing), strict=False), 1):
                blocks.append((cache.blocks_of(spare, index, key.sealed), key.sealed))
                cache.storage.unpack(*blocks[-1], count_tokens(key.tokens), hit.payload)
                hits.append(hit._replace(payload=[]))
        if is_whole := len(blocks) == end - first:
            self._copy(request, match, blocks)
        cache.release(spare, keep=False)
        return hits if is_whole else None

    def _fetch(self, keys: Sequence[BlockKey]) -> Iterator[Hit]:
        while keys:
            before = len(keys)
            for tier in self._lookup.tiers:
                for hit in tier.fetch_run(keys):
                    keys = keys[1:]
                    yield hit
            if len(keys) == before:
                return

    def _copy(self, request: Request, match: Match, blocks: list[_Blocks]) -> None:
        storage, run, there = self._decoder.kv, match.positions, match.there
        tables, start = self._cache.tables_of(request), there.start % BLOCK_SIZE
        if blocks[0][1]:  # `read` takes the first block that it is given to be exact
            blocks, start = [([NULL_BLOCK] * len(tables), False), *blocks], start + BLOCK_SIZE
        theirs = [
            BlockTable(*([own[group] * (kind == sealed) for own, kind in blocks] for sealed in (False, True)))
            for group in range(len(tables))
        ]

        [row] = request.table_rows([0])
        self._decoder.positions.reserve(row + max(there.stop, run.stop))
        table = self._decoder.positions.rows[row:]
        rows = table[there.start : there.stop], table[run.start : run.stop]
        turns = {
            rotation: rotation.between(*rows) for rotation in set(self._rotations) if rotation and match.shift
        }
        for layer, rotation in enumerate(self._rotations):
            keys, values = (part[:, start:] for part in storage.read(layer, theirs, start + len(run)))
            storage.write(
                layer, tables, run.start, turns[rotation](keys) if rotation in turns else keys, values
            )
