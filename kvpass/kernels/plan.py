"""A lowered model: plain data that every backend shares. Tensors appear only as numbered variables."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from kvpass.kernels.ops import Attend, Embedding, Op, Product
from kvpass.kernels.sealed import SealedFormat
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.system.forks import cached_property

Kind = TypeVar("Kind", bound=Op)


@dataclass(frozen=True)
class Var:
    index: int


@dataclass(frozen=True)
class Instruction:
    op: Op
    out: Var
    width: int = 0  # of the result, if that is fp32 and [tokens, width]
    on_wanted: bool = False  # it acts on the step's wanted rows, not on all its tokens

    @cached_property
    def inputs(self) -> list[Var]:
        found: list[Var] = []
        self.op.map(Var, found.append)
        return found

    @property
    def factors(self) -> list[Var]:
        """The matrices, or the stack of experts, that it multiplies by."""
        return self.op.weights if isinstance(self.op, Product) else []

    @property
    def label(self) -> str:
        return f"{self.op.name} -> {self.width}" if self.width else self.op.name


class BlockPart(NamedTuple):
    """What one tensor of the pool holds of each block."""

    var: Var
    shape: tuple[int, ...]
    dtype: torch.dtype
    runs_of_tokens: int  # it is this many runs, each of all the block's tokens in order; 0 if sealed

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class LayerKV:
    """Where one attention layer's part of the pool is bound, and its shape."""

    keys: Var
    values: Var
    kv_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    window: int
    sealed: Var | None = None
    bits: int = 0  # of a sealed value

    @property
    def exact_parts(self) -> tuple[BlockPart, BlockPart]:
        heads = self.kv_heads
        return (
            BlockPart(self.keys, (heads, self.key_size, BLOCK_SIZE), self.dtype, heads * self.key_size),
            BlockPart(self.values, (heads, BLOCK_SIZE, self.value_size), self.dtype, heads),
        )

    @property
    def sealed_part(self) -> BlockPart | None:
        if self.sealed is None:
            return None
        record = SealedFormat(self.bits, self.key_size, self.value_size).record_bytes
        return BlockPart(self.sealed, (self.kv_heads, record), torch.uint8, 0)


@dataclass(frozen=True)
class PositionTable:
    """All that depends on position alone. `program` turns positions into the table's `rows`."""

    var: Var
    program: list[Instruction]
    rows: Var
    width: int


@dataclass(frozen=True)
class Plan:
    token_ids: Var  # [tokens, 1], as are the positions
    positions: Var
    step: Var
    weights: dict[str, Var]  # by their names in the model
    constants: list[Instruction]  # from weights alone; run once
    position_table: PositionTable | None
    segments: list[list[Instruction]]  # the embedding, one for each layer, and the head
    layers: list[LayerKV]
    logits: Var
    stable_length: int | None  # past this many tokens, the model changes how it treats earlier ones
    # The constant that stands for the text's last position, if past `stable_length` only the position
    # table changes, and only once.
    last_position: Var | None = None
    embeddings: Var | None = None  # the tokens' embeddings
    reads_only_embeddings: bool = False  # nothing else is computed from their ids

    @property
    def rescales(self) -> bool:
        """Whether that is why it has a stable length. If not, its attention is served only so far."""
        return any(instruction.op.name == "last_position" for instruction in self.constants)

    def serves(self, length: int) -> bool:
        return self.last_position is not None or length <= (self.stable_length or length)

    def reads_position_table(self, op: Op) -> bool:
        """Such a lookup goes by the step's `table_rows`."""
        return isinstance(op, Embedding) and op.table == (self.position_table and self.position_table.var)

    def derived_from(self, weights: Iterable[Var]) -> set[Var]:
        """Those, and the constants that are computed from them."""
        derived = set(weights)
        for instruction in self.constants:
            if not derived.isdisjoint(instruction.inputs):
                derived.add(instruction.out)
        return derived

    def bound_vars(self) -> set[Var]:
        """What a step reads and does not compute: constants, the position table and the pools."""
        read = {var for instruction in self.instructions() for var in instruction.inputs}
        return read - {self.token_ids, self.positions, self.step, *(i.out for i in self.instructions())}

    def first_readers(self) -> list[Attend]:
        """Of each of the `layers`. Later attention may read the same KV."""
        firsts: dict[Var, Attend] = {}
        for op in self.ops(Attend):
            firsts.setdefault(op.keys, op)
        return list(firsts.values())

    def ops(self, kind: type[Kind]) -> list[Kind]:
        return [instruction.op for instruction in self.instructions() if isinstance(instruction.op, kind)]

    def instructions(self) -> Iterator[Instruction]:
        for segment in self.segments:
            yield from segment
