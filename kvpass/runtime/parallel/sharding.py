"""layer(x)  ->  sum over the ranks of layer(x) on each one's heads, and likewise on its share of the MLP"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvpass.errors import KVPassError
from kvpass.kernels import ops
from kvpass.kernels.plan import Instruction, Var
from kvpass.runtime.bound_plan import BoundPlan
from kvpass.runtime.parallel.demand import Demand, runs_in
from kvpass.runtime.parallel.ranks import Ranks
from kvpass.weights.column_shares import Cut, column_shares, columns_for
from kvpass.weights.read_only import unpacked


def shard(bound: BoundPlan, ranks: Ranks, will_stream: bool) -> None:
    """Leaves this rank's part of the plan. Its logits are whole, and the same on every rank."""
    widths = {instruction.out: instruction.width for instruction in bound}
    layers = []
    for layer, attend in zip(bound.layers, bound.plan.first_readers(), strict=True):
        heads = widths[attend.q] // layer.key_size
        # Every head reads the whole latent, so each rank keeps it.
        check_heads(heads, heads if attend.value_q else layer.kv_heads, ranks.count)
        layers.append(
            layer if attend.value_q else dataclasses.replace(layer, kv_heads=layer.kv_heads // ranks.count)
        )
    (sharder := _Sharder(bound, ranks)).rewrite()
    shares = column_shares(list(sharder.cuts.values()), in_file=will_stream)
    bound.constants.update(zip(sharder.cuts, shares, strict=True))
    bound.layers = layers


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


class _Shard(NamedTuple):
    """What this rank has of an activation."""

    var: Var
    columns: np.ndarray  # a mask
    on_wanted: bool


class _Sharder:
    def __init__(self, bound: BoundPlan, ranks: Ranks) -> None:
        self._bound, self._ranks = bound, ranks
        self._demand = Demand(bound, ranks.count)
        self._held: dict[Var, _Shard] = {}
        self._written: list[Instruction] = []
        self.cuts: dict[Var, Cut] = {}  # constants that are still to be made

    def rewrite(self) -> None:
        logits = self._bound.plan.logits
        for index, segment in enumerate(self._bound.segments):
            self._written = self._bound.segments[index] = []
            for instruction in segment:
                self._rewrite(instruction)
        self._gather_shares(logits, into=logits)
        held = self._bound.embeddings and self._held[self._bound.embeddings]
        self._bound.embeddings = held.var if held and held.columns.all() else None

    def _rewrite(self, instruction: Instruction) -> None:
        demand, op, out, on_wanted = self._demand, instruction.op, instruction.out, instruction.on_wanted
        if not instruction.width:
            self._written.append(dataclasses.replace(instruction, op=self._reading_own_columns(instruction)))
            return
        columns = demand.computed[out][self._ranks.rank]
        if isinstance(op, ops.Narrow):
            var = self._take(op.x, demand.operands(instruction)["x"][self._ranks.rank])
        elif isinstance(op, ops.Gather):
            var = self._write(self._gathering_own_columns(op, columns), int(columns.sum()), on_wanted)
        elif isinstance(op, ops.Linear) and out in demand.summed:
            var = self._write_sum(instruction, op)
        else:
            if isinstance(own := self._reading_own_columns(instruction), ops.Linear):
                own = self._with_own_rows(own, columns)
            elif isinstance(own, ops.HeadLinear):
                heads = own.experts // self._ranks.count
                stack = self._bound.constants[own.weights[0]].split(heads)[self._ranks.rank]
                own = ops.changed(own, weights=[self._bound.constant(stack)], experts=heads)
            var = self._write(own, int(columns.sum()), on_wanted)
        self._held[out] = _Shard(var, columns, on_wanted)
        # A norm after attention, for one, reads the other ranks' heads too.
        if (demand.needed[out] & ~demand.computed[out]).any():
            self._gather_shares(out, into=self._bound.new_var())

    def _write(self, op: ops.Op, width: int, on_wanted: bool) -> Var:
        self._written.append(Instruction(op, self._bound.new_var(), width, on_wanted))
        return self._written[-1].out

    def _take(self, value: Var, wanted: np.ndarray) -> Var:
        """A var with just these columns of an activation, or of a constant row."""
        if value not in self._held:
            if wanted.all():
                return value
            return self._bound.constant(
                unpacked(self._bound.constants[value])[..., np.flatnonzero(wanted).tolist()]
            )
        var, columns, on_wanted = self._held[value]
        if (among := wanted[columns]).all():
            return var
        width = int(among.sum())
        if len(runs := runs_in(among)) == 1:
            return self._write(ops.Narrow(x=var, start=runs[0].start, width=width), width, on_wanted)
        gather = ops.Gather(sources=[var], columns=np.flatnonzero(among).tolist())
        return self._write(gather, width, on_wanted)

    def _reading_own_columns(self, instruction: Instruction) -> Any:
        parts: dict[str, Any] = {
            name: self._take(getattr(instruction.op, name), mask[self._ranks.rank])
            for name, mask in self._demand.operands(instruction).items()
        }
        whole: Any = instruction.op.map(Var, lambda s: self._held[s].var if s in self._held else s)
        return ops.changed(whole, **parts)

    def _gathering_own_columns(self, gather: ops.Gather, columns: np.ndarray) -> ops.Gather:
        sources = [
            self._held.get(source) or _Shard(source, np.ones(self._demand.width_of(source), bool), False)
            for source in gather.sources
        ]
        places = np.concatenate([source.columns for source in sources]).cumsum() - 1
        own = places[np.array(gather.columns)[columns]]
        return ops.Gather(sources=[source.var for source in sources], columns=own.tolist())

    def _with_own_rows(self, op: ops.Linear, columns: np.ndarray) -> ops.Linear:
        if columns.all():
            return op
        rows = np.tile(columns, 1 + op.gated)
        matrices = [self._bound.constants[var] for var in op.weights]
        masks = np.split(rows, np.cumsum([len(matrix) for matrix in matrices])[:-1])
        parts = [matrix[run] for matrix, mask in zip(matrices, masks, strict=True) for run in runs_in(mask)]
        weights = list(map(self._bound.constant, parts))
        return ops.changed(op, weights=weights, bias=op.bias and self._take(op.bias, rows))

    def _write_sum(self, product: Instruction, op: ops.Linear) -> Var:
        [own] = runs_in(self._demand.operands(product)["x"][self._ranks.rank])
        matrices = [self._bound.constants[var] for var in op.weights]
        kept = columns_for(matrices, own)
        self.cuts |= (cuts := {self._bound.new_var(): (matrix, kept) for matrix in matrices})
        op = self._reading_own_columns(product)
        x = op.x if kept == own else self._padded(op.x, own, kept, matrices[0].device, product.on_wanted)
        op = ops.changed(op, x=x, weights=list(cuts))
        if self._ranks.rank:
            op = ops.changed(op, bias=None, residual=None)
        partial = self._write(op, product.width, product.on_wanted)
        all_reduce = ops.Callback(function=self._ranks.summed, inputs=[partial])
        return self._write(all_reduce, product.width, product.on_wanted)

    def _padded(self, x: Var, own: slice, kept: slice, device: torch.device, on_wanted: bool) -> Var:
        """With zeros for the other ranks' columns that the matrix could not be cut from."""
        width = own.stop - own.start
        zero = self._bound.constant(torch.zeros(1, 1, dtype=torch.float32, device=device))
        columns = [*[width] * (own.start - kept.start), *range(width), *[width] * (kept.stop - own.stop)]
        return self._write(ops.Gather(sources=[x, zero], columns=columns), len(columns), on_wanted)

    def _gather_shares(self, value: Var, into: Var) -> None:
        shares = self._demand.shares(width := self._demand.widths[value])
        own, on_wanted = self._take(value, shares[self._ranks.rank]), self._held[value].on_wanted
        function = functools.partial(_side_by_side, self._ranks, shares.sum(1).tolist())
        all_gather = ops.Callback(function=function, inputs=[own])
        self._written.append(Instruction(all_gather, into, width, on_wanted))
        self._held[value] = _Shard(into, np.ones(width, bool), on_wanted)


def _side_by_side(ranks: Ranks, widths: list[int], own: Tensor) -> Tensor:
    parts = ranks.gathered(F.pad(own, (0, max(widths) - own.shape[1])))
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)
