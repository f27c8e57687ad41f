"""A request's state in all groups: allocated, filled, published, kept. Not for two threads at once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache.budget import Budget, Shortage
from kvpass.runtime.cache.groups.checkpoints import Checkpoints
from kvpass.runtime.cache.groups.full_attention import FullAttention
from kvpass.runtime.cache.groups.group import StateGroup
from kvpass.runtime.cache.groups.recurrent import Recurrent
from kvpass.runtime.cache.groups.sliding_window import SlidingWindow
from kvpass.runtime.cache.index import BlockKey, Entry, Place, PrefixIndex
from kvpass.runtime.cache.pins import Pins
from kvpass.runtime.cache.pool import NULL_BLOCK
from kvpass.runtime.cache.prefix import Prefix, block_tokens
from kvpass.runtime.cache.storage import BlockTable, KVStorage
from kvpass.runtime.cache.tiers.tier import Tier
from kvpass.runtime.request import Request


class Approximate(NamedTuple):
    """Positions whose KV is not what a cold run gives. No look-up finds their blocks, or later ones."""

    runs: list[range]
    mark: bytes  # joins that block's address

    @property
    def first_block(self) -> int:
        return self.runs[0].start // BLOCK_SIZE


@dataclass
class SequenceState:
    """A running request's way through the index."""

    root: Prefix
    entries: list[Entry] = field(default_factory=list)
    is_restored: bool = False  # some of its prefix came from a lossy tier
    approximate: Approximate | None = None
    known: int = 0  # tokens whose blocks are cached, though it has to compute them again


def place_of(request: Request, index: int) -> Place | None:
    """Of its block of this index."""
    if len(request.overlay.table_rows) > 1:
        return None  # its rows do not count up by one, as after an image with positions of several axes
    return Place(index * BLOCK_SIZE, *request.table_rows([index * BLOCK_SIZE]))


class PrefixCache:
    def __init__(
        self,
        storage: KVStorage,
        limit: int | None = None,  # in bytes; None follows the free memory
        # Of all that KV depends on, beside the tokens. None turns reuse off.
        fingerprint: bytes | None = None,
        tiers: Sequence[Tier] = (),
        slides: bool = True,  # whether layers with a window release what lies behind it
        state_tiers: Sequence[Tier] = (),  # for recurrent layers' checkpoints
    ) -> None:
        self.storage, self.tiers, self.fingerprint = storage, tiers, fingerprint
        self.all_tiers = [*tiers, *state_tiers]
        self.index, self.budget = PrefixIndex(), Budget(storage, limit, tiers)
        self.paged = [
            SlidingWindow(n, self.budget, self.index, window)
            if window and slides
            else FullAttention(n, self.budget)
            for n, window in enumerate(storage.windows)
        ]
        self.groups: list[StateGroup] = [*self.paged]
        self.recurrent: Recurrent | None = None
        if storage.states:
            checkpoints = Checkpoints(n := len(self.paged), self.budget, self.index, state_tiers)
            keeps_texts = fingerprint is not None
            self.recurrent = Recurrent(
                n, self.budget, storage.states, checkpoints, self._has_room, keeps_texts
            )
            self.groups.append(self.recurrent)
        # A recurrent state is kept only at a block's end, and a part of a block is of no use without one.
        self.keeps_parts = self.recurrent is None
        self.pins = Pins(self.index, self.groups, storage)
        self.sequences: dict[Request, SequenceState] = {}  # of the requests that are attached
        self.on_release: Callable[[Request, SequenceState], None] | None = None  # for texts that stay cached
        self.evicted_blocks = 0

    def is_sealed(self, index: int) -> bool:
        """Whether a text's block of this index is sealed once it is full."""
        return self.storage.is_quantised and index > 0

    def tables_of(self, request: Request) -> list[BlockTable]:
        return [group.tables[request] for group in self.paged]

    def blocks_of(self, request: Request, index: int, sealed: bool = False) -> list[int]:
        return [table[sealed][index] for table in self.tables_of(request)]

    def parent_of(self, request: Request, index: int) -> Prefix | None:
        """The prefix before one of a request's blocks, if that is the next that can be published."""
        state = self.sequences[request]
        if self.fingerprint is None or index != len(state.entries):
            return None
        parent = request.overlay.before_block(index, state.entries[-1].prefix if index else state.root)
        if state.approximate and index == state.approximate.first_block:
            return parent.then(state.approximate.mark)
        return parent

    def attach(self, request: Request, entries: Sequence[Entry] = ()) -> None:
        """Starts a request after full entries that all groups serve."""
        self.sequences[request] = state = SequenceState(Prefix.empty(self.fingerprint or b"", request.salt))
        request.computed = len(entries) * BLOCK_SIZE
        for entry in entries:
            self._extend(state, entry)
        for group in self.groups:
            group.attach(request, entries)

    def allocate(self, request: Request, end: int, reserved: int = 0, evicts: bool = True) -> None:
        """Room for a step up to `end`, and to keep `reserved` tokens. Or Shortage, and no change."""
        if (
            request.computed % BLOCK_SIZE
            and max(end, reserved) // BLOCK_SIZE == request.computed // BLOCK_SIZE
        ):
            return
        # It will swap its own blocks for those as it goes.
        reserved *= request.computed >= self.sequences[request].known
        self._make_room([group.needs(request, end, reserved) for group in self.groups], evicts)
        for group in self.groups:
            group.allocate(request, end, reserved)

    def advance(self, request: Request, end: int) -> None:
        """The request's KV is now complete up to `end`. Blocks that have filled can be found from now on."""
        filled, request.computed = range(request.computed // BLOCK_SIZE, end // BLOCK_SIZE), end
        for index in filled:
            self._publish(request, index, self.is_sealed(index))
        for group in self.groups if filled else ():
            group.advance(request, filled)

    def keep_draft(self, request: Request) -> None:
        """Keeps the KV of the draft tokens that the text has taken, and gives up the room of the others."""
        if (verified := request.verified) is None:
            return
        # A copy, as the request's own thread may be following the draft further.
        path, request.verified = verified.path.copy(), None
        request.hidden = None if request.hidden is None else request.hidden[path]
        for group in self.groups:
            group.keep_draft(request, verified.start, path)
        self.advance(request, verified.start + len(path))
        self.trim(request)

    def rewind(self, request: Request, length: int) -> None:
        """Afterwards its tokens from `length` on may be changed. It computes again what it loses."""
        if request.computed > length:
            for group in reversed(self.groups):
                length = group.rewind(request, length)
            # A published block is never written to.
            if length < max(1, len(self.sequences[request].entries) * BLOCK_SIZE):
                self.release(request)
            request.computed = min(request.computed, length)

    def trim(self, request: Request) -> None:
        for group in self.groups:
            group.trim(request)

    def fork(self, parent: Request, child: Request) -> bool:
        """The child shares the published blocks and gets copies of the rest, if those fit."""
        self.keep_draft(parent)
        self.trim(parent)
        try:
            self._make_room([group.own_bytes(parent) for group in self.groups])
        except Shortage:
            return False
        state = self.sequences[parent]
        self.sequences[child] = SequenceState(
            state.root, state.entries.copy(), state.is_restored, state.approximate
        )
        self.index.hold(state.entries)
        child.computed = parent.computed
        for group in self.groups:
            group.fork(parent, child)
        return True

    def release(self, request: Request, keep: bool = True, is_whole: bool = False) -> list[Entry]:
        """Returns the entries of its text. Without `keep`, only blocks that are published already stay.

        A client's text may have been stopped anywhere, so its last block stays only if the text `is_whole`.
        """
        if (state := self.sequences.get(request)) is None:
            return []
        self.keep_draft(request)
        if keep and self.keeps_parts and request.computed % BLOCK_SIZE and (is_whole or not request.client):
            self._publish(request, request.computed // BLOCK_SIZE, sealed=False)
        if keep and state.entries:
            for group in self.groups:
                group.store(state.entries)
            for tier in self.tiers:
                tier.store(state.entries[: state.approximate.first_block if state.approximate else None])
            if self.on_release:
                self.on_release(request, state)
        self.index.let_go(state.entries)
        for group in self.groups:
            group.release(request)
        request.computed, request.prefill = 0, None
        del self.sequences[request]
        return state.entries

    @contextmanager
    def holding(self, entries: Sequence[Entry]) -> Iterator[None]:
        """Within the block they are not evicted. If it raises, the cache has to be reset."""
        holders: list[PrefixIndex | StateGroup] = [self.index, *self.groups]
        for holder in holders:
            holder.hold(entries)
        yield
        for holder in holders:
            holder.let_go(entries)

    def reset(self, keep: bool) -> None:
        """Detaches all requests. With `keep`, entries and pins stay, even after an interrupted call."""
        for request in self.sequences:
            request.computed, request.verified, request.prefill = 0, None, None
        self.sequences = {}
        for tier in {*self.all_tiers, *self.budget.charged}:  # first, as they may still be reading blocks
            tier.reset()
        if not keep:
            self.pins.clear()
        self.index.reset(self.index if keep else ())
        self.budget.reset([list(map(group.kept_by, self.index)) for group in self.groups])
        for group in self.groups:
            group.reset(self.index)
        self.pins.hold_again()

    def _extend(self, state: SequenceState, entry: Entry) -> None:
        self.index.hold([entry])
        entry.count_use(state.entries[-1] if state.entries else None)
        state.entries.append(entry)
        state.is_restored |= entry.is_restored

    def _publish(self, request: Request, index: int, sealed: bool) -> None:
        start, state = index * BLOCK_SIZE, self.sequences[request]
        end = min(request.computed, start + BLOCK_SIZE)
        if end > request.shared_tokens or (parent := self.parent_of(request, index)) is None:
            return
        is_found = end - start == BLOCK_SIZE and not (
            state.approximate and index >= state.approximate.first_block
        )
        place = place_of(request, index) if is_found else None
        key = BlockKey(parent, block_tokens(request.tokens, index, end), sealed, place)
        if entry := self._entry_for(key, is_clients=request.client is not None):
            entry.is_restored |= state.is_restored and not entry.is_whole
            self._extend(state, entry)
            for group in self.groups:
                group.publish(request, index, entry)

    def _entry_for(self, key: BlockKey, is_clients: bool) -> Entry | None:
        """An earlier one that holds as much, or else a new one."""
        # Between clients no entry stands in for a shorter one: its absence would show how the longer begins.
        longer = None if is_clients else self.index.nearest(key.parent, key.tokens, key.sealed)
        if longer and longer.is_whole and longer.tokens.startswith(key.tokens):
            return longer
        if (entry := self.index.add(key, [NULL_BLOCK] * len(self.paged))) is None:
            return self.index.find(key.parent, key.tokens)
        entry.replaces_beginnings = not is_clients
        for beginning in () if is_clients else self.index.beginnings(key.parent, key.tokens):
            # A sealed block cannot stand in for a part of itself.
            if not (beginning.holders or (key.sealed and beginning.warmed)):
                entry.uses = max(entry.uses, beginning.uses - 1)
                self._free(beginning, self.groups)
                self.index.remove(beginning)
        return entry

    def _make_room(self, needs: list[int], evicts: bool = True) -> None:
        budget = self.budget
        while any(needs) and not budget.has_free(needs):
            if not evicts or budget.held_bytes + sum(needs) > budget.limit_bytes:
                raise Shortage
            if self.recurrent and self.recurrent.checkpoints.evict_spare():
                continue
            if not any(
                tier.shrink(budget.limit_bytes, must=not budget.idle_bytes) for tier in budget.charged
            ):
                if not self.index.idle:  # another engine's pins hold the rest
                    raise Shortage
                self._evict(*self.index.next_to_evict())

    def shrink(self, nbytes: int) -> None:
        """Evicts until so much of the limit is free, as far as it can."""
        with suppress(Shortage):
            self._make_room([nbytes, *[0] * (len(self.groups) - 1)])

    def _has_room(self, nbytes: int, evicts: bool) -> bool:
        """In the recurrent group."""
        try:
            self._make_room([*[0] * len(self.paged), nbytes], evicts)
        except Shortage:
            # With no attention an entry takes none of the budget, so nothing else would evict these.
            while not self.budget.idle_bytes and self.index.idle:
                self._evict(*self.index.next_to_evict())
            return False
        return True

    def _evict(self, entry: Entry, group: int | None) -> None:
        if entry.is_whole and (group is None or group < len(self.paged)):
            self.evicted_blocks += 1
            for tier in self.tiers:
                tier.offer(entry)
        self._free(entry, self.groups if group is None else [self.groups[group]])
        if group is None:
            self.index.remove(entry, is_evicted=True)

    def _free(self, entry: Entry, groups: Iterable[StateGroup]) -> None:
        for tier in self.tiers:
            tier.wait_for(entry)
        for group in groups:
            group.evict(entry)
