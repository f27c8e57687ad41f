"""A step as the kernels read it: one list of integers, in sections that are padded to a bucket's size.

All steps of one `Shape` launch the same kernels with the same arguments, so one CUDA graph serves them.
"""

from collections.abc import Collection, Iterator
from itertools import accumulate, chain
from typing import NamedTuple

from torch import Tensor

from kvpass.kernels.packed import round_up
from kvpass.kernels.step import BLOCK_SIZE, NOWHERE, Step

# Each run of this many blocks has a softmax of its own, whether one program computes a query or several.
SPAN_BLOCKS = 4
TILE_FIELDS = 8
# A program for each span pays only for few queries, and needs room for each span's sums.
_MAX_SPLIT_ROWS, _MAX_PARTIAL_SUMS = 128, 4096


class Shape(NamedTuple):
    tokens: int
    wanted: int
    tiles: int = 0
    tile_rows: int = 0  # of the longest tile
    spans: int = 1  # if more than 1, each has programs of its own
    seals: int = 0
    groups: int = 1  # of layers, each with slots, tiles and seals of its own
    walks: int = 0  # sequences, if recurrent layers visit them

    @property
    def section_sizes(self) -> list[int]:
        """In multiples of 16 bytes, as Triton compiles a kernel again for another alignment."""
        of_a_group = self.tokens, TILE_FIELDS * self.tiles, 2 * self.seals
        of_states = 2 * self.walks, self.tokens * bool(self.walks)
        sizes = *[self.tokens] * 4, self.wanted, *of_states, *of_a_group * self.groups
        return [round_up(size, 4) for size in sizes]


class Sections(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    horizons: Tensor
    table_rows: Tensor
    wanted: Tensor
    walks: Tensor  # where each sequence's visits begin and end in `tables`
    logs: Tensor
    # These three have a section for each group.
    slots: list[Tensor]  # block * BLOCK_SIZE + slot, and -1 for padding
    tiles: list[Tensor]
    seals: list[Tensor]  # an exact block and the sealed one that it becomes, and -1 for padding
    tables: Tensor  # the tiles' blocks and paths, and the visits

    @staticmethod
    def of(numbers: Tensor, shape: Shape) -> "Sections":
        *parts, tables = numbers.tensor_split([*accumulate(shape.section_sizes)])
        ids, positions, horizons, rows, wanted, walks, logs, *rest = parts
        return Sections(
            ids, positions, horizons, rows, wanted, walks, logs, rest[::3], rest[1::3], rest[2::3], tables
        )


class Tile(NamedTuple):
    """Rows whose horizons lie in one block, and the blocks that they read. Padding has no rows."""

    row: int
    rows: int
    table: int  # where the sequence's exact blocks are listed
    sealed_table: int
    first_block: int
    end_block: int
    path: int = -1  # for a draft token off the first branch: where its block's slots are listed, by position
    unused: int = 0


def bucket(count: int) -> int:
    """Few sizes, so few graphs: 1, 4, 16, 32, 64 and the multiples of 128."""
    return next((size for size in (0, 1, 4, 16, 32, 64) if count <= size), round_up(count, 128))


def lay_out(
    step: Step, padded: bool, groups: Collection[int], sealed_groups: Collection[int], has_states: bool
) -> tuple[Shape, list[int]]:
    """Only the sections of these `groups` are filled."""
    size = bucket if padded else int
    shape = Shape(size(len(step.token_ids)), size(len(step.wanted)), groups=max(groups, default=-1) + 1)
    rows = step.token_ids, step.positions, step.last_read, step.table_rows or step.positions, step.wanted
    sections = [(section, 0) for section in rows]
    tables: list[int] = []
    walks: list[int] = []
    for visits in step.visits if has_states else ():
        walks += len(tables), len(tables) + 3 * len(visits)
        tables += chain.from_iterable(visits)
    sections += (walks, 0), (step.logs if walks else [], NOWHERE)
    if groups:
        spans = 1 << (max(step.last_read) // (SPAN_BLOCKS * BLOCK_SIZE)).bit_length()
        if shape.tokens > _MAX_SPLIT_ROWS or shape.tokens * spans > _MAX_PARTIAL_SUMS:
            spans = 1
        max_seals = 0
        for group in range(shape.groups):
            slots, tiles, seals = (
                _of_group(step, group, group in sealed_groups, spans > 1, tables)
                if group in groups
                else ([], [], [])
            )
            sections += (slots, -1), ([field for tile in tiles for field in tile], 0), (seals, -1)
            max_seals = max(max_seals, len(seals) // 2)
        # Every group has the same tiles, but for their tables.
        longest = max(tile.rows for tile in tiles)
        shape = Shape(*shape[:2], size(len(tiles)), size(longest), spans, size(max_seals), shape.groups)

    shape = shape._replace(walks=size(len(walks) // 2))

    numbers: list[int] = []
    for (section, filler), length in zip(sections, shape.section_sizes, strict=True):
        numbers += section + [filler] * (length - len(section))
    return shape, numbers + tables


def _of_group(
    step: Step, group: int, seals_kv: bool, is_split: bool, tables: list[int]
) -> tuple[list[int], list[Tile], list[int]]:
    """Its slots, tiles and seals. `tables` gains what the tiles point to."""
    slots: list[int] = []
    tiles: list[Tile] = []
    seals: list[int] = []
    places = step.slots
    for sequence, (rows, blocks) in enumerate(step.sequences(group)):
        slots += [blocks[place // BLOCK_SIZE] * BLOCK_SIZE + place % BLOCK_SIZE for place in places[rows]]
        sealed = step.sealed_table(sequence, group) if seals_kv else []
        table = len(tables)
        tables += blocks + sealed
        for run in _runs(step.last_read, rows):
            own = step.last_read[run[0]] // BLOCK_SIZE
            tile = Tile(run[0], len(run), table, table + len(blocks), 0, own + 1)
            tiles += _by_branch(tile, step, places, tables, is_split)
        for index, slot in (divmod(position, BLOCK_SIZE) for position in step.positions[rows] if seals_kv):
            if index and slot == BLOCK_SIZE - 1:
                seals += blocks[index], sealed[index]
    return slots, tiles, seals


def _runs(positions: list[int], rows: slice) -> Iterator[range]:
    """Up to BLOCK_SIZE rows at a time, whose positions lie in one block."""
    start = rows.start
    for row in range(start + 1, rows.stop + 1):
        if (
            row in (rows.stop, start + BLOCK_SIZE)
            or positions[row] // BLOCK_SIZE != positions[start] // BLOCK_SIZE
        ):
            yield range(start, row)
            start = row


def _by_branch(tile: Tile, step: Step, places: list[int], tables: list[int], is_split: bool) -> list[Tile]:
    """A draft token whose slot is not its position reads its block through a path, which `tables` gains."""
    rows = range(tile.row, tile.row + tile.rows)
    if places[rows[-1]] == step.positions[rows[-1]]:
        return [tile]
    branches = [row for row in rows if places[row] != step.positions[row]]
    tiles = []
    # The spans before the tree's own are the same for all its tokens.
    if is_split and (shared := (tile.end_block - 1) // SPAN_BLOCKS * SPAN_BLOCKS):
        tiles.append(tile._replace(end_block=shared))
        tile = tile._replace(first_block=shared)
    tiles.append(tile._replace(rows=tile.rows - len(branches)))
    for branch in branches:
        tiles.append(tile._replace(row=branch, rows=1, path=len(tables)))
        path, row = list(range(BLOCK_SIZE)), branch
        while places[row] != step.positions[row]:
            path[step.positions[row] % BLOCK_SIZE], row = places[row] % BLOCK_SIZE, step.parents[row]
        tables += path
    return tiles
