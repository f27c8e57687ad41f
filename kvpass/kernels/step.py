"""What one pass over the weights works on."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

BLOCK_SIZE = 64


@dataclass(frozen=True)
class Step:
    """A flat list of tokens: some from each sequence, one sequence after another."""

    token_ids: list[int]
    positions: list[int]
    lengths: list[int]  # how many of the tokens each sequence has
    blocks: list[list[int]]  # for each sequence, the block that holds each BLOCK_SIZE positions
    wanted: list[int]  # the rows whose logits are wanted
    # With quantised KV: each sequence's sealed blocks. A query reads its own block and the first from
    # `blocks`, and those between from here. Entries that no query reads may be any block.
    sealed_blocks: list[list[int]] = field(default_factory=list)
    # With drafts: for each draft token the row that it follows, and -1 for every other token.
    parents: list[int] = field(default_factory=list)
    # These two are the decoder's to apply. Its texts are past the plan's stable length:
    is_long: bool = False
    # From each of these rows on, [tokens, width] in the place of what the ids would give.
    embeddings: list[tuple[int, Tensor]] = field(default_factory=list)

    @property
    def slots(self) -> list[int]:
        """Where each row's KV goes, counted as positions are. A draft token takes the next that is free."""
        slots = list(self.positions)
        for row, parent in enumerate(self.parents):
            if parent >= 0:
                slots[row] = slots[row - 1] + 1
        return slots

    def slots_read_by(self, row: int) -> list[int]:
        """The slot of each position up to a row's own."""
        slots, read = self.slots, list(range(self.positions[row] + 1))
        while slots[row] != self.positions[row]:
            read[self.positions[row]], row = slots[row], self.parents[row]
        return read

    def sequences(self) -> Iterator[tuple[slice, list[int]]]:
        """Each sequence's rows and blocks."""
        start = 0
        for length, blocks in zip(self.lengths, self.blocks, strict=True):
            yield slice(start, start + length), blocks
            start += length


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
