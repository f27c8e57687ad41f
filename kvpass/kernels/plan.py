"""A lowered model: plain data that every backend shares. Tensors appear only as numbered slots."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.fx.node import map_aggregate

from kvpass.kernels.step import BLOCK_SIZE


@dataclass(frozen=True)
class Slot:
    index: int


@dataclass(frozen=True)
class Instruction:
    op: str  # a name from the op set, "getitem", or an ATen op such as "aten.erf.default"
    out: Slot
    args: list[Any]
    kwargs: dict[str, Any]
    width: int = 0  # of the result, if that is fp32 and [tokens, width]
    on_wanted: bool = False  # it acts on the step's wanted rows, not on all its tokens

    @cached_property
    def inputs(self) -> list[Slot]:
        leaves: list[Any] = []
        map_aggregate((self.args, self.kwargs), leaves.append)
        return [leaf for leaf in leaves if isinstance(leaf, Slot)]

    @property
    def label(self) -> str:
        return f"{self.op} -> {self.width}" if self.width else self.op


@dataclass(frozen=True)
class LayerKV:
    """Where one attention layer's part of the pool is bound, and its shape."""

    keys: Slot
    values: Slot
    kv_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    window: int

    @property
    def bytes_per_token(self) -> int:
        return self.kv_heads * (self.key_size + self.value_size) * self.dtype.itemsize

    @property
    def block_shapes(self) -> dict[Slot, tuple[int, int, int]]:
        return {
            self.keys: (self.kv_heads, self.key_size, BLOCK_SIZE),
            self.values: (self.kv_heads, BLOCK_SIZE, self.value_size),
        }


@dataclass(frozen=True)
class PositionTable:
    """All that depends on position alone. `program` turns positions into the table's `rows`."""

    slot: Slot
    program: list[Instruction]
    rows: Slot
    width: int


@dataclass(frozen=True)
class Plan:
    token_ids: Slot  # [tokens, 1], as are the positions
    positions: Slot
    step: Slot
    weights: dict[str, Slot]  # by their names in the model
    constants: list[Instruction]  # from weights alone; run once
    position_table: PositionTable | None
    segments: list[list[Instruction]]  # the embedding, one for each layer, and the head
    layers: list[LayerKV]
    logits: Slot
    stable_length: int | None  # past this many tokens, the model changes how it treats earlier ones

    def instructions(self) -> Iterator[Instruction]:
        for segment in self.segments:
            yield from segment
