"""What one pass over the weights works on."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

if TYPE_CHECKING:
    from kvpass.kernels.plan import Var

BLOCK_SIZE = 64
# In the place of a block that is loaded, and of one that is stored to.
CARRIED, ZEROS = -1, -2
NOWHERE = -1


class Visit(NamedTuple):
    """A recurrent layer takes a row into a state. Unless it loads one, that is the visit's before it."""

    row: int
    load: int = CARRIED
    store: int = NOWHERE


class Patch(NamedTuple):
    """Rows of one of a plan's activations that do not follow from the tokens alone."""

    var: "Var"
    start: int  # a step's row, or a text's position
    values: Tensor  # [rows, width]
    adds: bool = False  # to what is there, and else they take its place


class Watch(NamedTuple):
    """Asks for some rows' queries. The decoder adds those of each of these layers to `seen`."""

    rows: range
    layers: range
    seen: list[Any]


@dataclass(slots=True)
class Step:
    """A flat list of tokens: some from each sequence, one sequence after another."""

    token_ids: list[int]
    positions: list[int]
    lengths: list[int]  # how many of the tokens each sequence has
    # Block tables: the block that holds each BLOCK_SIZE positions. Each group of layers has its own, and
    # that of sequence s in group g is at g * len(lengths) + s. A block that lies wholly behind the window
    # of the sequence's first token here is never read, so any block may stand in for it.
    blocks: list[list[int]]
    wanted: list[int]  # the rows whose logits are wanted
    # With quantised KV: such tables of sealed blocks. A query reads its own block and the first from
    # `blocks`, and those between from here. Entries that no query reads may be any block.
    sealed_blocks: list[list[int]] = field(default_factory=list)
    # With drafts: for each draft token the row that it follows, and -1 for every other token.
    parents: list[int] = field(default_factory=list)
    patches: list[Patch] = field(default_factory=list)  # for the decoder
    watches: list[Watch] = field(default_factory=list)  # for the decoder
    # If it is a list, the decoder adds the wanted rows' hidden states to it, where it can tell those.
    hidden: list[Tensor] | None = None
    # The row of the position table that each token reads. If empty, the positions.
    table_rows: list[int] = field(default_factory=list)
    # With recurrent layers: each sequence's visits. They take every row, and those of a tree may repeat some.
    visits: list[list[Visit]] = field(default_factory=list)
    # With drafts too: for each row, the block that keeps what it gave to those layers, or NOWHERE.
    logs: list[int] = field(default_factory=list)
    # The last position that each token's query reads, whose KV this step or an earlier one has stored.
    # If empty, the positions. A window still counts from the token's own.
    horizons: list[int] = field(default_factory=list)
    # For the decoder: in layers that have no window, no query reads past its own position.
    looks_ahead_only_in_windows: bool = False

    def for_layer(self, window: int) -> "Step":
        if window or not self.looks_ahead_only_in_windows:
            return self
        return replace(self, horizons=list(map(min, self.horizons, self.positions)))

    @property
    def slots(self) -> list[int]:
        """Where each row's KV goes, counted as positions are. A draft token takes the next that is free."""
        slots = list(self.positions)
        for row, parent in enumerate(self.parents):
            if parent >= 0:
                slots[row] = slots[row - 1] + 1
        return slots

    @property
    def last_read(self) -> list[int]:
        return self.horizons or self.positions

    def slots_read_by(self, row: int) -> list[int]:
        """The slot of each position up to a row's own."""
        slots, read = self.slots, list(range(self.positions[row] + 1))
        while slots[row] != self.positions[row]:
            read[self.positions[row]], row = slots[row], self.parents[row]
        return read

    def only_wanted(self) -> "Step":
        """Its wanted rows as a step of their own. They are in order, and a draft's are all among them."""
        if len(wanted := self.wanted) == len(self.token_ids):
            return self
        new_rows = {-1: -1} | {row: new for new, row in enumerate(wanted)}
        return Step(
            [self.token_ids[row] for row in wanted],
            [self.positions[row] for row in wanted],
            [
                bisect_left(wanted, rows.stop) - bisect_left(wanted, rows.start)
                for rows, _ in self.sequences()
            ],
            self.blocks,
            list(range(len(wanted))),
            self.sealed_blocks,
            [new_rows[self.parents[row]] for row in wanted if self.parents],
            horizons=[self.horizons[row] for row in wanted if self.horizons],
        )

    def sequences(self, group: int = 0) -> Iterator[tuple[slice, list[int]]]:
        """Each sequence's rows, and its block table in this group."""
        start, count = 0, len(self.lengths)
        for length, blocks in zip(self.lengths, self.blocks[group * count :][:count], strict=True):
            yield slice(start, start + length), blocks
            start += length

    def sealed_table(self, sequence: int, group: int = 0) -> list[int]:
        return self.sealed_blocks[group * len(self.lengths) + sequence]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)
