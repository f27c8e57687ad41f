"""What a request's KV depends on beside its token ids: embeddings, an image, an adapter, other positions."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from kvpass.kernels.plan import Instruction
from kvpass.kernels.step import Patch, Step
from kvpass.runtime.cache.prefix import Prefix


class Span(NamedTuple):
    """Positions that all read the keys up to one horizon. No step ends among them."""

    start: int
    end: int
    horizon: int


@dataclass(frozen=True, eq=False)
class Overlay:
    """The request's salt, or else the marks, have to name all of it."""

    patches: Sequence[Patch] = ()
    spans: Sequence[Span] = ()
    # The rows of the position table that its first tokens read. Later ones take those after the last.
    table_rows: Sequence[int] = ()
    # Each joins the address of the block of its index.
    marks: Mapping[int, bytes] = field(default_factory=dict)
    looks_ahead_only_in_windows: bool = False

    def rows_for(self, positions: list[int]) -> list[int]:
        if not (rows := self.table_rows):
            return positions
        shift = rows[-1] + 1 - len(rows)
        return [rows[position] if position < len(rows) else position + shift for position in positions]

    def before_block(self, index: int, prefix: Prefix) -> Prefix:
        """The block's parent, from the prefix that ends before it."""
        return prefix.then(self.marks[index]) if index in self.marks else prefix

    def has_same_marks(self, other: "Overlay", blocks: int) -> bool:
        indices = (index for index in (*self.marks, *other.marks) if index < blocks)
        return all(self.marks.get(index) == other.marks.get(index) for index in indices)

    def step_end(self, start: int, end: int) -> int:
        """For a step from `start` that would end there: an end outside the spans, if possible earlier."""
        for span in self.spans:
            if max(start, span.start) < end < span.end:
                return span.start if span.start > start else span.end
        return end

    def add_to(self, step: Step, first: int, start: int) -> None:
        """The step's rows from `first` on are the request's from the position `start` on."""
        end = start + len(step.positions) - first
        for patch in self.patches:
            if (since := max(start, patch.start)) < (until := min(end, patch.start + len(patch.values))):
                values = patch.values[since - patch.start : until - patch.start]
                step.patches.append(patch._replace(start=first + since - start, values=values))
        for span in self.spans:
            if (since := max(start, span.start)) < (until := min(end, span.end)):
                step.horizons += step.positions[len(step.horizons) : first + since - start]
                step.horizons += [span.horizon] * (until - since)
                step.looks_ahead_only_in_windows |= self.looks_ahead_only_in_windows


NO_OVERLAY = Overlay()


def apply_patches(step: Step, instruction: Instruction, result: Tensor) -> None:
    """Those that are for this instruction's result, in place."""
    for _, start, values, adds in (patch for patch in step.patches if patch.var == instruction.out):
        if instruction.on_wanted:
            values = values[[row - start for row in step.wanted if start <= row < start + len(values)]]
            start = bisect_left(step.wanted, start)
        rows = result[start : start + len(values)]
        rows.add_(values.to(rows.device)) if adds else rows.copy_(values)
