"""The life of a request's blocks: found or reserved, filled, listed, kept. Not for two threads at once."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

import xxhash

from kvpass.kernels.step import BLOCK_SIZE, blocks_for
from kvpass.runtime.cache.budget import Budget, Shortage
from kvpass.runtime.cache.compact.codec import Codec
from kvpass.runtime.cache.compact.tier import CompactTier
from kvpass.runtime.cache.disk import DiskTier
from kvpass.runtime.cache.host import HostTier
from kvpass.runtime.cache.index import Entry, PrefixIndex
from kvpass.runtime.cache.pool import Block
from kvpass.runtime.cache.prefix import Prefix, Salt, block_tokens, common_tokens, count_tokens
from kvpass.runtime.cache.reuse import Reuse
from kvpass.runtime.cache.sources import Sources
from kvpass.runtime.cache.storage import KVStorage
from kvpass.runtime.request import Request


class PrefixCache:
    def __init__(
        self,
        storage: KVStorage,
        limit: int | None,  # in bytes; None follows the free memory
        fingerprint: bytes | None,  # of all that KV depends on, beside the tokens; None turns reuse off
        disk: DiskTier | None = None,
        host: HostTier | None = None,
        lends_chunks: bool = False,
        codec: Codec | None = None,  # that the disk has too
    ) -> None:
        self.storage = storage
        self._quantised = storage.block_bytes[True] > 0
        self._fingerprint = fingerprint
        self._pins: dict[Prefix, list[Entry]] = {}
        self.requests: dict[Request, None] = {}  # those that are attached
        self.totals: Counter[str] = Counter()  # of prompt tokens: all, those reused, and those from disk
        self.disk, self.host = disk, host
        self.compact = CompactTier(codec) if codec else None
        self.lower_tiers = [
            tier for tier in (host, disk) if tier and not codec
        ]  # that give a block's own bits
        self.index = PrefixIndex(storage.block_bytes)
        self.sources = Sources(self.index) if lends_chunks else None
        self._marks = itertools.count()
        before_free = disk.wait_for if disk else lambda block: None
        on_eviction = host.keep if host else lambda entry: None
        self.budget = Budget(storage, self.index, limit, before_free, on_eviction, self.compact)

    @property
    def reuses(self) -> bool:
        return self._fingerprint is not None

    @property
    def pinned_bytes(self) -> int:
        return self.budget.pool.bytes_of({entry.block for pin in self._pins.values() for entry in pin})

    def contents_digest(self) -> tuple[int, int]:
        """The same for caches that have served the same calls, whatever their fingerprints."""
        return sum(xxhash.xxh3_64_intdigest(entry.tokens) for entry in self.index), self.pinned_bytes

    def is_sealed(self, index: int) -> bool:
        """Whether a sequence's block of this index is sealed once it is full."""
        return self._quantised and index > 0

    def walk(self, tokens: Sequence[int], salt: Salt, end: int) -> tuple[Prefix, list[Entry]]:
        """The full blocks that are listed of the tokens before `end`, and the prefix that they make."""
        prefix, entries = Prefix.empty(self._fingerprint or b"", salt), []
        for index in range(end // BLOCK_SIZE):
            if (entry := self.index.find(prefix, block_tokens(tokens, index))) is None:
                break
            prefix = entry.prefix
            entries.append(entry)
        return prefix, entries

    def parent_of(self, request: Request, index: int) -> Prefix | None:
        """The prefix before one of a request's blocks, if that is the next that can be listed."""
        if self._fingerprint is None or request.is_private or index != len(request.entries):
            return None
        parent = request.entries[-1].prefix if index else Prefix.empty(self._fingerprint, request.salt)
        return parent.then(request.mark) if index == request.exact_blocks else parent

    def mark_approximate(self, request: Request, borrowed: list[range]) -> None:
        """Before it has any of that KV. Its blocks from there on are listed where no look-up will come."""
        # The mark has a length that no tokens have.
        request.borrowed, request.mark = borrowed, next(self._marks).to_bytes(9, "little")

    def count(self, request: Request, reuse: Reuse) -> None:
        """Once for each prompt."""
        request.reuse = reuse
        self.totals.update(
            all=len(request.tokens),
            reused=reuse.tokens,
            disk=reuse.disk_tokens,
            approximate=reuse.approximate_tokens,
        )

    def count_approximate(self, request: Request, recomputed: int) -> None:
        """Brings the counts in line with what the request has borrowed."""
        if reuse := request.reuse:
            tokens = sum(map(len, request.borrowed))
            more = tokens + reuse.restored_tokens - reuse.approximate_tokens
            request.reuse = dataclasses.replace(
                reuse,
                tokens=reuse.tokens + more,
                approximate_tokens=reuse.approximate_tokens + more,
                recomputed_tokens=recomputed,
            )
            self.totals.update(reused=more, approximate=more)

    def hold(self, entries: Sequence[Entry]) -> None:
        """A text's first entries, which count as used once more. `index.release` lets go of them."""
        self.index.hold(entries)
        for parent, entry in zip([None, *entries], entries, strict=False):
            _count_use(entry, parent)

    def least_bytes(self, requests: Iterable[Request], at_longest: bool = False) -> int:
        """What these requests need at once if they share all that they can."""
        blocks: set[tuple[object, bool]] = set()
        for request in requests:
            known, prefix = len(request.tokens), Prefix.empty(b"", request.salt)
            length = max(known, request.longest if at_longest else 0)
            for index, sealed in enumerate(self._kinds(length)):
                prefix = prefix.then(block_tokens(request.tokens, index))
                is_shared = self.reuses and (index + 1) * BLOCK_SIZE < known
                blocks.add((prefix if is_shared else (request, index), sealed))
            if self._quantised and length > BLOCK_SIZE:
                blocks.add((request, False))
        return sum(self.storage.block_bytes[sealed] for _, sealed in blocks)

    def most_tokens(self) -> int:
        """Of one request that holds all blocks."""
        limit, sizes = self.budget.update_limit(), self.storage.block_bytes
        if not self._quantised or limit < 2 * sizes[False]:
            return limit // sizes[False] * BLOCK_SIZE
        # The first block is exact, and so is the open one, which needs a sealed one for its last token.
        return (2 + (limit - 2 * sizes[False]) // sizes[True]) * BLOCK_SIZE - 1

    def check_room(self, requests: Sequence[Request]) -> None:
        """Raises Shortage, before any work is done, for new requests that could never run together."""
        limit = self.budget.update_limit()
        unshared = sum(blocks_for(len(request.tokens)) + 1 for request in requests)
        if unshared * max(self.storage.block_bytes.values()) > limit and self.least_bytes(requests) > limit:
            raise Shortage(0)

    def attach(self, request: Request) -> None:
        """Gives a new request the full blocks that memory holds of it, short of its last token."""
        self.requests[request] = None
        usable = 0 if request.is_private else len(request.tokens) - 1
        for entry in self.walk(request.tokens, request.salt, usable)[1]:
            self._extend(request, entry)
            request.blocks.append(entry.block)
        request.computed = len(request.entries) * BLOCK_SIZE

    def fork(self, parent: Request, child: Request) -> None:
        """The child shares the listed blocks and gets copies of the rest, or nothing if those do not fit."""
        self.requests[child] = None
        self.index.hold(parent.entries)
        shared = len(parent.entries)
        child.entries, child.blocks = parent.entries.copy(), parent.blocks[:shared]
        child.borrowed, child.mark = parent.borrowed.copy(), parent.mark
        child.is_restored = parent.is_restored
        try:
            self.reserve(child, parent.computed)
        except Shortage:
            self.release(child, keep=False)
            return
        for sources, targets in (
            (parent.blocks[shared:], child.blocks[shared:]),
            (parent.open_blocks, child.open_blocks),
        ):
            for source, target in zip(sources, targets, strict=False):
                self.storage.copy(source, target)
        child.computed = parent.computed

    def copy_part(self, request: Request, source: Entry | Request, end: int) -> bool:
        """Copy-on-write, up to the position `end`. False if the copy has no room beside its source."""
        # A client has its block already. Holding the source would show in the order of evictions.
        listed = [source] if isinstance(source, Entry) and not request.client else []
        for entry in listed:
            self._use(request, entry)
        try:
            self.reserve(request, end)
            block = source.block if isinstance(source, Entry) else source.unfinished_block
            self.storage.copy(block, request.unfinished_block)
            request.is_restored |= source.is_restored
            request.computed = end
        except Shortage:
            pass
        self.index.release(listed)
        return request.computed == end

    def reserve(self, request: Request, length: int) -> None:
        """Gives the request a place for the KV of its first `length` tokens, or raises Shortage."""
        kinds = self._kinds(length, start=len(request.blocks))
        opens = self._quantised and length > BLOCK_SIZE and not request.open_blocks
        if kinds or opens:
            self.budget.update_limit()
            blocks = self.budget.take(kinds + [False] * opens)
            request.blocks += blocks[: len(kinds)]
            request.open_blocks += blocks[len(kinds) :]

    def open_up_to(self, request: Request, end: int) -> None:
        """Before a step with quantised KV: an exact block for each that the step writes to."""
        if request.open_blocks:
            missing = blocks_for(end) - request.first_open - len(request.open_blocks)
            request.open_blocks += self.budget.take([False] * missing)

    def advance(self, request: Request, end: int) -> None:
        """The request's KV is now complete up to `end`. Blocks that have filled can be found from now on."""
        filled = range(request.computed // BLOCK_SIZE, end // BLOCK_SIZE)
        sealed = max(1, end // BLOCK_SIZE) - request.first_open
        request.computed = end
        if request.open_blocks and sealed:
            # One is kept for the tokens to come.
            kept = request.open_blocks.pop(min(sealed, len(request.open_blocks) - 1))
            self.budget.free(request.open_blocks)
            request.open_blocks = [kept]
        for index in filled:
            if entry := self._list(request, index, request.blocks[index]):
                self._extend(request, entry)
                if entry.block != request.blocks[index]:
                    self.budget.free([request.blocks[index]])
                    request.blocks[index] = entry.block

    def reserve_draft(self, request: Request, nodes: int) -> int:
        """Room for a draft on the request's last token. Returns for how many nodes, as it evicts nothing."""
        length = len(request.tokens)
        end = length - 1 + nodes
        to_open = blocks_for(end) - request.first_open - len(request.open_blocks) if self._quantised else 0
        kinds = self._kinds(end, start=len(request.blocks))
        if not kinds and to_open <= 0:
            return nodes
        self.budget.update_limit()
        if not self.budget.has_free(kinds + [False] * to_open):
            # With quantised KV, a block's last slot needs the sealed block too.
            return max(length, min(end, blocks_for(length) * BLOCK_SIZE - self._quantised)) - length + 1
        blocks = self.budget.take(kinds + [False] * to_open)
        request.blocks += blocks[: len(kinds)]
        request.open_blocks += blocks[len(kinds) :]
        return nodes

    def settle(self, request: Request) -> None:
        """Keeps the KV of the draft tokens that the text has taken, and gives up the room of the others."""
        if (verified := request.verified) is None:
            return
        # A copy, as the request's own thread may be following the draft further.
        root, path, request.verified = verified.start % BLOCK_SIZE, verified.path.copy(), None
        if moves := {root + depth: root + node for depth, node in enumerate(path) if node != depth}:
            self.storage.move_slots(request.unfinished_block, moves)
        self.advance(request, verified.start + len(path))
        self.trim(request)

    def publish(self, request: Request) -> None:
        """A client's text is whole as it stands. Lists a copy of its last block, if that has room."""
        self.settle(request)
        index, rest = divmod(request.computed, BLOCK_SIZE)
        if not rest or self.parent_of(request, index) is None:
            return
        try:
            [copy] = self.budget.take([False])
        except Shortage:
            return
        self.storage.copy(request.unfinished_block, copy)
        if entry := self._list(request, index, copy):
            self._use(request, entry)
            self.index.release([entry])
            request.published = entry
        if entry is None or entry.block != copy:
            self.budget.free([copy])

    def release(self, request: Request, warmed: bool = False, keep: bool = True) -> None:
        """Keeps the request's KV for later ones, or else only what is listed. Harmless if it has none."""
        if request not in self.requests:
            return
        self.settle(request)
        own = [*request.blocks[len(request.entries) :], *request.open_blocks]
        index, rest = divmod(request.computed, BLOCK_SIZE)
        # A client's text may have been stopped anywhere, so its last block is left to `publish`.
        keeps_all = keep and not request.client
        if keeps_all and rest and (entry := self._list(request, index, request.unfinished_block)):
            self._extend(request, entry)
            entry.warmed |= warmed
            own = [block for block in own if block != entry.block]
        if keep and self.disk:
            last = [request.published] if request.published and self.index.lists(request.published) else []
            self.disk.store(request.entries[: request.exact_blocks] + last)
        if keeps_all and self.sources and request.entries and request.embeddings is None:
            self.sources.add(
                request.salt, request.entries, request.tokens[: request.computed], request.borrowed
            )
        self.index.release(request.entries)
        self.budget.free(own)
        self._detach(request)

    def pin(self, tokens: Sequence[int], salt: Salt) -> None:
        """Keeps what is cached of these tokens from being evicted."""
        parent, entries = self.walk(tokens, salt, len(tokens))
        rest = block_tokens(tokens, len(entries))
        if (last := self.index.nearest(parent, rest)) and common_tokens(last.tokens, rest):
            entries.append(last)
        self.index.hold(entries)
        self.unpin(tokens, salt)
        self._pins[_name_of(tokens, salt)] = entries

    def unpin(self, tokens: Sequence[int], salt: Salt) -> bool:
        entries = self._pins.pop(_name_of(tokens, salt), None)
        self.index.release(entries or ())
        return entries is not None

    def clear(self) -> None:
        self._pins.clear()
        if self.sources:
            self.sources.clear()
        self._reset(())

    def repair(self) -> None:
        """After a call here was interrupted. An entry is listed only while its block is whole."""
        self._reset(self.index)

    def _reset(self, entries: Iterable[Entry]) -> None:
        """Running requests lose their blocks, and are attached again."""
        for request in list(self.requests):
            self._detach(request)
        self.index.reset(entries)
        if self.host:
            self.host.clear()
        if self.compact is not None:
            self.compact.clear()
        self.budget.reset()
        for pin in self._pins.values():
            self.index.hold(pin)

    def _detach(self, request: Request) -> None:
        request.blocks, request.open_blocks, request.entries, request.computed = [], [], [], 0
        request.verified, request.borrowed, request.published, request.is_restored = None, [], None, False
        del self.requests[request]

    def trim(self, request: Request) -> None:
        """Frees the blocks that lie beyond the request's tokens."""
        length = len(request.tokens)
        opened = max(0, blocks_for(length) - request.first_open, length > BLOCK_SIZE)
        for blocks, kept in ((request.blocks, self._count(length)), (request.open_blocks, opened)):
            self.budget.free(blocks[kept:])
            del blocks[kept:]

    def _count(self, length: int) -> int:
        """The blocks of a sequence. With quantised KV, one that is still open has no place yet."""
        return max(1, length // BLOCK_SIZE) if self._quantised else blocks_for(length)

    def _kinds(self, length: int, start: int = 0) -> list[bool]:
        """Whether each block of a sequence ends up sealed."""
        return [self.is_sealed(index) for index in range(start, self._count(length))]

    def _use(self, request: Request, entry: Entry) -> None:
        self.index.hold([entry])
        _count_use(entry, request.entries[-1] if request.entries else None)

    def _extend(self, request: Request, entry: Entry) -> None:
        self._use(request, entry)
        request.entries.append(entry)
        request.is_restored |= entry.is_restored

    def _list(self, request: Request, index: int, block: Block) -> Entry | None:
        """The entry for one of the request's blocks: an earlier one that holds as much, or else a new one."""
        if (parent := self.parent_of(request, index)) is None:
            return None
        tokens = block_tokens(request.tokens, index, request.computed)
        earlier = self.index.nearest(parent, tokens, block.sealed)
        # Between clients no entry stands in for a shorter one: its absence would show how the longer begins.
        if earlier and (earlier.tokens == tokens if request.client else earlier.tokens.startswith(tokens)):
            return earlier
        place = request.place_of(index) if count_tokens(tokens) == BLOCK_SIZE else None
        if entry := self.index.add(parent, tokens, block, place, request.is_restored):
            entry.replaces_beginnings = not request.client
            for beginning in self.index.beginnings(parent, tokens) if entry.replaces_beginnings else ():
                # A sealed block cannot stand in for a part of itself.
                if not (beginning.holders or (block.sealed and beginning.warmed)):
                    entry.uses = max(entry.uses, beginning.uses - 1)
                    self.index.remove(beginning)
                    self.budget.free([beginning.block])
        return entry


def _count_use(entry: Entry, parent: Entry | None) -> None:
    # Never more than its parent, which must outlast it.
    entry.uses = min(entry.uses + 1, parent.uses) if parent else entry.uses + 1


def _name_of(tokens: Sequence[int], salt: Salt) -> Prefix:
    runs = (block_tokens(tokens, index) for index in range(blocks_for(len(tokens))))
    return Prefix.empty(b"", salt).then(b"".join(runs))
