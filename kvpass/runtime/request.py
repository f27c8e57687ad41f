from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from kvpass.kernels.step import BLOCK_SIZE, blocks_for
from kvpass.runtime.cache.index import Entry, Place
from kvpass.runtime.cache.pool import Block
from kvpass.runtime.cache.prefix import Salt, refined
from kvpass.runtime.cache.reuse import Reuse
from kvpass.runtime.draft import Verified


class Switch(NamedTuple):
    """Where a text passes its model's stable length, and takes the second position table."""

    position: int
    starts_over: bool = True  # all its KV is then computed again with that table


@dataclass(eq=False)
class Request:
    """One sequence. Its owner appends tokens, and the engine catches up with them."""

    tokens: list[int]
    chunk: int | None = None  # the most of its tokens in one step
    salt: Salt = None  # it shares KV only with requests of the same salt
    longest: int = 0  # the most tokens that it may come to compute, if that is known
    is_private: bool = False  # it reuses no KV, and leaves none
    # [tokens, width], in the place of its first ids, which are then 0. Its salt has to name them.
    embeddings: Tensor | None = None
    switch: Switch | None = None
    # A random name for a sender who has no salt, and so does not trust the others who have none. Requests of
    # different clients share whole blocks and whole texts, and no drafts: a guess at one token shows nothing.
    client: bytes | None = None
    seeks_chunks: bool = False  # its prompt may borrow known text, and has not been searched for that yet
    computed: int = 0  # how many tokens have their KV
    logits: Tensor | None = None  # [vocabulary], after its last token
    reuse: Reuse | None = None
    verified: Verified | None = None  # its latest draft, of which only the root counts as computed yet

    # Where each BLOCK_SIZE positions stay. The first are those of its entries; the rest are its own.
    blocks: list[Block] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    published: Entry | None = None  # the end of a client's latest whole text, for the disk
    # With quantised KV: exact blocks for the positions that are not sealed yet, from `first_open` on.
    open_blocks: list[Block] = field(default_factory=list)
    # The positions whose KV comes from other texts. From the first of them on, all its KV is approximate.
    borrowed: list[range] = field(default_factory=list)
    mark: bytes = b""  # what keeps its first approximate block from being found as an exact one
    is_restored: bool = (
        False  # some of its prefix was compact once, so all its KV from there on is approximate
    )

    def place_of(self, index: int) -> Place | None:
        """Of one of its blocks, unless that has borrowed KV in it or before it."""
        if self.exact_blocks is not None and index >= self.exact_blocks:
            return None
        return Place(index * BLOCK_SIZE, is_long=self.switch is not None and self.switch.position == 0)

    @property
    def exact_blocks(self) -> int | None:
        """How many come before the first approximate one, if it has any."""
        return self.borrowed[0].start // BLOCK_SIZE if self.borrowed else None

    @property
    def scope(self) -> Salt:
        """What drafters learn from a text serves only the requests of its scope."""
        return self.client or self.salt

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_long(self) -> bool:
        """Whether its next token takes the second position table."""
        return self.switch is not None and self.computed >= self.switch.position

    def make_long(self) -> "Request":
        """All its tokens take the second position table. It must have no KV."""
        self.switch, self.salt = Switch(0), long_salt(self.salt)
        return self

    def twin(self) -> "Request":
        """With the same text, and no KV yet."""
        given = self.chunk, self.salt, self.longest, self.is_private, self.embeddings, self.switch
        return Request(self.tokens.copy(), *given, self.client)

    @property
    def first_open(self) -> int:
        """A sequence's first block is never sealed."""
        return max(1, self.computed // BLOCK_SIZE)

    @property
    def unfinished_block(self) -> Block:
        """The exact block that the next token goes to."""
        index = self.computed // BLOCK_SIZE
        return self.open_blocks[0] if index and self.open_blocks else self.blocks[index]

    def tables(self, end: int) -> tuple[list[int], list[int]]:
        """The numbers of its exact and sealed blocks up to a position. Where there is none, 0 stands in."""
        count = blocks_for(end)
        numbers = [block.number for block in self.blocks[:count]]
        if not self.open_blocks:
            return numbers, [0] * count
        exact = [numbers[0], *[0] * (self.first_open - 1), *(block.number for block in self.open_blocks)]
        return exact[:count], [0, *numbers[1:], 0][:count]


def long_salt(salt: Salt) -> Salt:
    return refined(salt, b"past the stable length")
