"""What one pass over the weights works on."""

from collections.abc import Iterator
from dataclasses import dataclass, field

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

    def sequences(self) -> Iterator[tuple[slice, list[int]]]:
        """Each sequence's rows and blocks."""
        start = 0
        for length, blocks in zip(self.lengths, self.blocks, strict=True):
            yield slice(start, start + length), blocks
            start += length


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
