"""Recurrent states that are kept for later texts. Each stands at the end of a full block's entry."""

from collections import Counter
from collections.abc import Iterable, Sequence

from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache.budget import Budget
from kvpass.runtime.cache.eviction import MAX_USES
from kvpass.runtime.cache.index import BlockKey, Entry, PrefixIndex
from kvpass.runtime.cache.state_storage import STATE
from kvpass.runtime.cache.tiers.tier import Tier

# Chat templates rewrite about so many of a prompt's last tokens.
_REWRITTEN = 32
_WIDEST_GAP = 64  # blocks
# Of the budget. Past this, spare checkpoints leave before anything else.
_SPARE_SHARE = 0.25


def is_needed(blocks: int, prompt_tokens: int) -> bool:
    """Whether a prompt's next turn is likely to go on after so many blocks."""
    return blocks in (prompt_tokens // BLOCK_SIZE, (prompt_tokens - _REWRITTEN) // BLOCK_SIZE)


def is_useful(blocks: int, tokens: int) -> bool:
    """Whether a text keeps a checkpoint after so many blocks, if only as a spare one.

    The gaps are two blocks, and double from eight blocks before its end. So what another text computes again
    is in proportion to what it does not share.
    """
    back = tokens // BLOCK_SIZE - blocks
    return back <= 1 or blocks % min(_WIDEST_GAP, 1 << max(1, back.bit_length() - 2)) == 0


def key_of(block: BlockKey | Entry) -> BlockKey:
    """What tiers know a block's checkpoint by. No tokens have the mark's length."""
    return BlockKey(block.parent.then(b"state"), block.tokens, sealed=True)


class Checkpoints:
    """Each is an entry outside the index, whose `uses` count the prompts that have gone on from it."""

    def __init__(self, number: int, budget: Budget, index: PrefixIndex, tiers: Sequence[Tier]) -> None:
        self.tiers, self.nbytes = tiers, budget.storage.block_bytes[number][STATE]
        self._number, self._budget, self._index = number, budget, index
        self.of: dict[Entry, Entry] = {}
        self.spare: dict[Entry, None] = {}  # those that no prompt is expected to need, the oldest first
        self._holders: Counter[Entry] = Counter()

    def add(self, entry: Entry, block: int, is_spare: bool) -> None:
        if entry in self.of:
            self._budget.free(self._number, STATE, block)
        else:
            key = key_of(entry)
            self.of[entry] = Entry(*key, key.parent.then(key.tokens), [block], replaces_beginnings=False)
            self.spare[entry] = None
            self._set_idle(entry, True)
        if not is_spare:
            self.spare.pop(entry, None)

    def touch(self, entry: Entry, is_running: bool = False) -> None:
        """It counts as new. A running text's leaves last, but unlike a held one it blocks no request."""
        if entry in self.of:
            self._set_idle(entry, False)
            self._set_idle(entry, True, MAX_USES if is_running else 1)

    def may_evict_for_spare(self, planned: int) -> bool:
        return self._is_within_share(len(self.spare) + planned + 1) or self._oldest_spare() is not None

    def evict_spare(self) -> bool:
        """One that is past their share, if there is one."""
        if self._is_within_share(len(self.spare)) or (oldest := self._oldest_spare()) is None:
            return False
        self.evict(oldest)
        return True

    def _is_within_share(self, count: int) -> bool:
        return count * self.nbytes <= _SPARE_SHARE * self._budget.limit()

    def _oldest_spare(self) -> Entry | None:
        return next((entry for entry in self.spare if entry not in self._holders), None)

    def is_held(self, entry: Entry) -> bool:
        return entry in self._holders

    def hold(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self._set_idle(entry, False)
            self._holders[entry] += 1

    def let_go(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if others := self._holders.pop(entry) - 1:
                self._holders[entry] = others
            self._set_idle(entry, True)

    def store(self, entries: Sequence[Entry]) -> None:
        """A request has left this text. The checkpoint that is worth most comes first."""
        for tier in self.tiers:
            tier.store([self.of[entry] for entry in reversed(entries) if entry in self.of])

    def take(self, entry: Entry) -> int:
        """Its block, which no one holds, is now the caller's."""
        self._set_idle(entry, False)
        for tier in self.tiers:
            tier.wait_for(self.of[entry])
            if entry not in self.spare:
                tier.offer(self.of[entry])
        self.spare.pop(entry, None)
        return self.of.pop(entry).blocks[0]

    def evict(self, entry: Entry) -> None:
        if entry in self.of:
            self._budget.free(self._number, STATE, self.take(entry))

    def reset(self) -> None:
        """After the index has been. Only its entries' checkpoints are left, and no one holds them."""
        self.of = {entry: own for entry, own in self.of.items() if entry in self._index}
        self.spare, self._holders = {entry: None for entry in self.spare if entry in self.of}, Counter()
        for entry in self.of:
            self._set_idle(entry, True)

    def _set_idle(self, entry: Entry, is_idle: bool, least_uses: int = 1) -> None:
        if entry in self.of and entry not in self._holders:
            self._budget.idle_bytes += self.nbytes if is_idle else -self.nbytes
            if is_idle:
                self._index.idle.add((entry, self._number), max(least_uses, self.of[entry].uses))
            else:
                self._index.idle.remove((entry, self._number))
