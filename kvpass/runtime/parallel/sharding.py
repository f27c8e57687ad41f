"""layer(x)  ->  sum over the ranks of layer(x) on each one's heads, and likewise on its share of the MLP"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvpass.errors import KVPassError
from kvpass.kernels.plan import PRODUCTS, Instruction, Slot
from kvpass.runtime.bound_plan import BoundPlan, computed_outside, with_arguments, with_slots
from kvpass.runtime.parallel.demand import Demand, runs_in
from kvpass.runtime.parallel.ranks import Ranks
from kvpass.weights.column_shares import Cut, column_shares, columns_for
from kvpass.weights.read_only import unpacked


def shard(bound: BoundPlan, ranks: Ranks, will_stream: bool) -> None:
    """Leaves this rank's part of the plan. Its logits are whole, and the same on every rank."""
    queries = (i.kwargs["q"] for i in bound if i.op == "attend")
    widths = {instruction.out: instruction.width for instruction in bound}
    for layer, query in zip(bound.layers, queries, strict=True):
        check_heads(widths[query] // layer.key_size, layer.kv_heads, ranks.count)
    (sharder := _Sharder(bound, ranks)).rewrite()
    shares = column_shares(list(sharder.cuts.values()), in_file=will_stream)
    bound.constants.update(zip(sharder.cuts, shares, strict=True))
    bound.layers = [dataclasses.replace(kv, kv_heads=kv.kv_heads // ranks.count) for kv in bound.layers]


def check_heads(heads: int, kv_heads: int, ranks: int) -> None:
    counts = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    if uneven := [f"{name}={count}" for name, count in counts.items() if count % ranks]:
        fitting = [
            str(count) for count in range(2, kv_heads + 1) if not heads % count and not kv_heads % count
        ]
        remedy = f"Launch {' or '.join(fitting)} processes, or use" if fitting else "Use"
        raise KVPassError(
            f'parallel="tensor" gives each rank the same number of heads, but {ranks} ranks do not divide '
            f"{' and '.join(uneven)}. {remedy} data parallelism."
        )


class _Held(NamedTuple):
    """What this rank has of an activation."""

    slot: Slot
    columns: np.ndarray  # a mask
    on_wanted: bool


class _Sharder:
    def __init__(self, bound: BoundPlan, ranks: Ranks) -> None:
        self._bound, self._ranks = bound, ranks
        self._demand = Demand(bound, ranks.count)
        self._held: dict[Slot, _Held] = {}
        self._written: list[Instruction] = []
        self.cuts: dict[Slot, Cut] = {}  # constants that are still to be made

    def rewrite(self) -> None:
        logits = self._bound.plan.logits
        for index, segment in enumerate(self._bound.segments):
            self._written = self._bound.segments[index] = []
            for instruction in segment:
                self._rewrite(instruction)
        self._gather_shares(logits, into=logits)
        held = self._bound.embeddings and self._held[self._bound.embeddings]
        self._bound.embeddings = held.slot if held and held.columns.all() else None

    def _rewrite(self, instruction: Instruction) -> None:
        demand, rank, out = self._demand, self._ranks.rank, instruction.out
        if not instruction.width:
            self._written.append(self._reading_own_columns(instruction))
            return
        columns = demand.computed[out][rank]
        if instruction.op == "narrow":
            slot = self._take(instruction.kwargs["x"], demand.operands(instruction)["x"][rank])
        elif instruction.op == "gather":
            slot = self._write(self._gathering_own_columns(instruction, columns), int(columns.sum()))
        elif out in demand.summed:
            slot = self._write_sum(instruction)
        else:
            own = self._reading_own_columns(instruction)
            slot = self._write(
                self._with_own_rows(own, columns) if own.op in PRODUCTS else own, int(columns.sum())
            )
        self._held[out] = _Held(slot, columns, instruction.on_wanted)
        # A norm after attention, for one, reads the other ranks' heads too.
        if (demand.needed[out] & ~demand.computed[out]).any():
            self._gather_shares(out, into=self._bound.new_slot())

    def _write(self, instruction: Instruction, width: int) -> Slot:
        self._written.append(dataclasses.replace(instruction, out=self._bound.new_slot(), width=width))
        return self._written[-1].out

    def _take(self, value: Slot, wanted: np.ndarray) -> Slot:
        """A slot with just these columns of an activation, or of a constant row."""
        if value not in self._held:
            if wanted.all():
                return value
            return self._bound.constant(
                unpacked(self._bound.constants[value])[..., np.flatnonzero(wanted).tolist()]
            )
        slot, columns, on_wanted = self._held[value]
        if (among := wanted[columns]).all():
            return slot
        if len(runs := runs_in(among)) == 1:
            op, given = "narrow", {"x": slot, "start": runs[0].start, "width": int(among.sum())}
        else:
            op, given = "gather", {"sources": [slot], "columns": np.flatnonzero(among).tolist()}
        return self._write(Instruction(op, slot, [], given, 0, on_wanted), int(among.sum()))

    def _reading_own_columns(self, instruction: Instruction) -> Instruction:
        parts = {
            name: self._take(instruction.kwargs[name], mask[self._ranks.rank])
            for name, mask in self._demand.operands(instruction).items()
        }
        whole = {slot: self._held[slot].slot for slot in instruction.inputs if slot in self._held}
        return with_arguments(with_slots(instruction, whole), **parts)

    def _gathering_own_columns(self, gather: Instruction, columns: np.ndarray) -> Instruction:
        sources = [
            self._held.get(source) or _Held(source, np.ones(self._demand.width_of(source), bool), False)
            for source in gather.kwargs["sources"]
        ]
        places = np.concatenate([source.columns for source in sources]).cumsum() - 1
        own = places[np.array(gather.kwargs["columns"])[columns]]
        return with_arguments(gather, sources=[source.slot for source in sources], columns=own.tolist())

    def _with_own_rows(self, product: Instruction, columns: np.ndarray) -> Instruction:
        if columns.all():
            return product
        rows = np.tile(columns, 2) if product.op == "gated_linear" else columns
        matrices = [self._bound.constants[slot] for slot in product.kwargs["weights"]]
        masks = np.split(rows, np.cumsum([len(matrix) for matrix in matrices])[:-1])
        parts = [matrix[run] for matrix, mask in zip(matrices, masks, strict=True) for run in runs_in(mask)]
        bias = product.kwargs.get("bias")
        return with_arguments(
            product, weights=list(map(self._bound.constant, parts)), bias=bias and self._take(bias, rows)
        )

    def _write_sum(self, product: Instruction) -> Slot:
        [own] = runs_in(self._demand.operands(product)["x"][self._ranks.rank])
        matrices = [self._bound.constants[slot] for slot in product.kwargs["weights"]]
        kept = columns_for(matrices, own)
        partial = self._reading_own_columns(product)
        self.cuts |= (cuts := {self._bound.new_slot(): (matrix, kept) for matrix in matrices})
        given: dict[str, Any] = {"weights": list(cuts)}
        if kept != own:
            given["x"] = self._padded(partial, own, kept)
        if self._ranks.rank:
            given |= {"bias": None, "residual": None}
        slot = self._write(with_arguments(partial, **given), product.width)
        return self._write(computed_outside(product, self._ranks.summed, slot), product.width)

    def _padded(self, product: Instruction, own: slice, kept: slice) -> Slot:
        """Its input, with zeros for the other ranks' columns that the matrix could not be cut from."""
        width = own.stop - own.start
        device = self._bound.constants[product.kwargs["weights"][0]].device
        zero = self._bound.constant(torch.zeros(1, 1, dtype=torch.float32, device=device))
        columns = [*[width] * (own.start - kept.start), *range(width), *[width] * (kept.stop - own.stop)]
        given = {"sources": [product.kwargs["x"], zero], "columns": columns}
        return self._write(dataclasses.replace(product, op="gather", kwargs=given), len(columns))

    def _gather_shares(self, value: Slot, into: Slot) -> None:
        shares = self._demand.shares(width := self._demand.widths[value])
        own, on_wanted = self._take(value, shares[self._ranks.rank]), self._held[value].on_wanted
        function = functools.partial(_side_by_side, self._ranks, shares.sum(1).tolist())
        self._written.append(computed_outside(Instruction("", into, [], {}, width, on_wanted), function, own))
        self._held[value] = _Held(into, np.ones(width, bool), on_wanted)


def _side_by_side(ranks: Ranks, widths: list[int], own: Tensor) -> Tensor:
    parts = ranks.gathered(F.pad(own, (0, max(widths) - own.shape[1])))
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)
