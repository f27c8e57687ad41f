"""Recurrent states that are kept for later texts. Each stands at the end of a full block's entry."""

from collections import Counter
from collections.abc import Iterable, Sequence

from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache.budget import Budget
from kvpass.runtime.cache.index import BlockKey, Entry, PrefixIndex
from kvpass.runtime.cache.state_storage import STATE
from kvpass.runtime.cache.tiers.tier import Tier

# Chat templates rewrite about so many of a prompt's last tokens.
_REWRITTEN = 32
_WIDEST_GAP = 64  # blocks


def is_needed(blocks: int, prompt_tokens: int) -> bool:
    """Whether a prompt's next turn is likely to go on after so many blocks."""
    return blocks in (prompt_tokens // BLOCK_SIZE, (prompt_tokens - _REWRITTEN) // BLOCK_SIZE)


def is_useful(blocks: int, tokens: int) -> bool:
    """Whether a text keeps a checkpoint after so many blocks, where there is room to spare.

    The gaps are two blocks, and double from eight blocks before its end. So what another text computes again
    is in proportion to what it does not share.
    """
    back = tokens // BLOCK_SIZE - blocks
    return back <= 1 or blocks % min(_WIDEST_GAP, 1 << max(1, back.bit_length() - 2)) == 0


def key_of(block: BlockKey | Entry) -> BlockKey:
    """What tiers know a block's checkpoint by. No tokens have the mark's length."""
    return BlockKey(block.parent.then(b"state"), block.tokens, sealed=True)


class Checkpoints:
    """Each is an entry outside the index, whose `uses` say how long it stays: with 0 it leaves first."""

    def __init__(self, number: int, budget: Budget, index: PrefixIndex, tiers: Sequence[Tier]) -> None:
        self.tiers, self.nbytes = tiers, budget.storage.block_bytes[number][STATE]
        self._number, self._budget, self._index = number, budget, index
        self.of: dict[Entry, Entry] = {}
        self.hits: Counter[Entry] = Counter()
        self._holders: Counter[Entry] = Counter()

    def add(self, entry: Entry, block: int, uses: int) -> None:
        if entry in self.of:
            self._budget.free(self._number, STATE, block)
            self.rank(entry, max(uses, self.of[entry].uses))
            return
        key = key_of(entry)
        self.of[entry] = Entry(
            *key, key.parent.then(key.tokens), [block], uses=uses, replaces_beginnings=False
        )
        self._set_idle(entry, True)

    def rank(self, entry: Entry, uses: int) -> None:
        self._set_idle(entry, False)
        self.of[entry].uses = uses
        self._set_idle(entry, True)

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
            if self.of[entry].uses:
                tier.offer(self.of[entry])
        self.hits.pop(entry, None)
        return self.of.pop(entry).blocks[0]

    def evict(self, entry: Entry) -> None:
        if entry in self.of:
            self._budget.free(self._number, STATE, self.take(entry))

    def reset(self) -> None:
        """After the index has been. Only its entries' checkpoints are left, and no one holds them."""
        for tier in self.tiers:
            tier.reset()
        self.of = {entry: own for entry, own in self.of.items() if entry in self._index}
        self.hits, self._holders = Counter({entry: self.hits[entry] for entry in self.of}), Counter()
        for entry in self.of:
            self._set_idle(entry, True)

    def _set_idle(self, entry: Entry, is_idle: bool) -> None:
        if entry in self.of and entry not in self._holders:
            self._budget.idle_bytes += self.nbytes if is_idle else -self.nbytes
            if is_idle:
                self._index.idle.add((entry, self._number), self.of[entry].uses)
            else:
                self._index.idle.remove((entry, self._number))
