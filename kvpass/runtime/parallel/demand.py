"""Which columns of each activation each rank needs, worked out backwards from the logits.

A rank attends with its own heads, and multiplies its own share of a product's inputs where the ranks sum
the result. All that leads there is then computed only as far as that needs, whatever the model's layout.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from kvpass.kernels import ops
from kvpass.kernels.plan import Instruction, Var
from kvpass.runtime.bound_plan import BoundPlan

# A column of their result comes from one column of each input.
_BY_COLUMN = (ops.Activate, ops.Arithmetic, ops.SelectRows, ops.Narrow, ops.Gather)
# Each run of a matrix's rows is a matrix to the kernels. Past this many, one that covers them is cheaper.
_MAX_RUNS = 8
_ELEMENTWISE_OPERANDS = {"x", "y", "residual"}
_BY_HEAD = ("q", "k", "v", "value_q", "slopes", "sinks")


class Demand:
    """Masks are [ranks, width], so that every rank comes to the same exchanges."""

    def __init__(self, bound: BoundPlan, ranks: int) -> None:
        self._ranks = ranks
        self._bound = bound
        self.widths = {instruction.out: instruction.width for instruction in bound if instruction.width}
        self._latents = {op.keys for op in bound.plan.ops(ops.Attend) if op.value_q}
        self.summed = self._products_to_sum()
        self.needed = {var: np.zeros((ranks, width), bool) for var, width in self.widths.items()}
        self.computed: dict[Var, np.ndarray] = {}  # at least what is needed, but for attention
        logits = bound.plan.logits
        self.needed[logits] = self.shares(self.widths[logits])
        for instruction in reversed(list(bound)):
            if instruction.width:
                self.computed[instruction.out] = self._computed_by(instruction)
            for var, mask in self._read_by(instruction):
                self.needed[var] |= mask

    def shares(self, width: int) -> np.ndarray:
        ends = np.arange(self._ranks + 1)[:, None] * width // self._ranks
        return (ends[:-1] <= np.arange(width)) & (np.arange(width) < ends[1:])

    def width_of(self, var: Var) -> int:
        """Of an activation, or of a constant that is one row for all tokens."""
        return self.widths.get(var) or self._bound.constants[var].shape[-1]

    def is_divisible(self, instruction: Instruction) -> bool:
        """Whether some of its columns can be computed without the others."""
        return bool(instruction.width) and isinstance(instruction.op, (*_BY_COLUMN, ops.Linear, ops.Norm))

    def operands(self, instruction: Instruction) -> Mapping[str, np.ndarray]:
        """The columns that it reads of those arguments that it does not read whole. Not for `gather`."""
        given, op = vars(instruction.op), instruction.op
        if isinstance(op, ops.StoreKV) and op.keys in self._latents:
            return {}
        if isinstance(op, ops.HeadLinear):  # each rank numbers its heads from 0
            return {"x": self.shares(self.widths[op.x]), "chosen": self.shares(op.experts)[[0] * self._ranks]}
        if isinstance(op, ops.Attend | ops.StoreKV):
            return {name: self.shares(self.width_of(given[name])) for name in _BY_HEAD if name in given}
        if not self.is_divisible(instruction):
            return {}
        if instruction.out in self.summed:
            return {"x": self.shares(self.widths[given["x"]])}
        computed = self.computed[instruction.out]
        if isinstance(op, ops.Narrow):
            return {"x": np.pad(computed, ((0, 0), (op.start, self.widths[op.x] - op.start - op.width)))}
        names = {"residual"} if isinstance(op, ops.Linear) else _ELEMENTWISE_OPERANDS
        return {
            name: computed
            for name, value in given.items()
            if name in names and isinstance(value, Var) and self._has_width(value, instruction.width)
        }

    def _has_width(self, var: Var, width: int) -> bool:
        shape = (self.widths[var],) if var in self.widths else self._bound.constants[var].shape
        return shape[-1:] == (width,)

    def _products_to_sum(self) -> set[Var]:
        """Those that close a half of a layer: they read attention's result, or the wide middle of an MLP."""
        divided: set[Var] = set()
        summed: set[Var] = set()
        for instruction in self._bound:
            if isinstance(op := instruction.op, ops.Attend | ops.HeadLinear):
                divided.add(instruction.out)
            elif not self.is_divisible(instruction):
                continue
            elif isinstance(op, _BY_COLUMN):
                if all(var in divided for var in instruction.inputs if var in self.widths):
                    divided.add(instruction.out)
            elif type(op) is ops.Linear and op.x in divided and op.activation == "identity":
                summed.add(instruction.out)
            elif isinstance(op, ops.Linear) and instruction.width >= max(self._ranks, self.widths[op.x]):
                divided |= {instruction.out} if op.residual is None else set()
        return summed

    def _computed_by(self, instruction: Instruction) -> np.ndarray:
        op, mask = instruction.op, self.needed[instruction.out].copy()
        if isinstance(op, ops.Attend | ops.HeadLinear):
            return self.shares(instruction.width)
        if not self.is_divisible(instruction) or instruction.out in self.summed:
            return np.ones_like(mask)
        mask[:, 0] |= ~mask.any(1)  # no kernel takes an empty activation
        if isinstance(op, ops.Norm):
            return mask.reshape(self._ranks, -1, op.size).any(2).repeat(op.size, 1)
        if isinstance(op, ops.Linear):
            rows = [len(self._bound.constants[weight]) for weight in op.weights]
            # The two matrices of a gated one have to be one run each.
            for part in [mask] if op.gated else np.split(mask, np.cumsum(rows)[:-1], 1):
                for own in part:
                    if len(runs := runs_in(own)) > (1 if op.gated else _MAX_RUNS):
                        own[runs[0].start : runs[-1].stop] = True
        return mask

    def _read_by(self, instruction: Instruction) -> Iterator[tuple[Var, np.ndarray | bool]]:
        if isinstance(op := instruction.op, ops.Gather) and instruction.width:
            yield from (pair for pair in self._sources(op, instruction.out) if pair[0] in self.widths)
            return
        masks = self.operands(instruction)
        for name, value in vars(op).items():
            read: list[Var] = []
            ops.map_leaves(value, Var, read.append)
            yield from ((var, masks.get(name, True)) for var in read if var in self.widths)

    def _sources(self, gather: ops.Gather, out: Var) -> Iterator[tuple[Var, np.ndarray]]:
        """The columns that it reads of each."""
        sources, columns = gather.sources, np.array(gather.columns)
        ends = np.cumsum([self.width_of(source) for source in sources])
        read = np.zeros((self._ranks, ends[-1]), bool)
        for own, computed in zip(read, self.computed[out], strict=True):
            own[columns[computed]] = True
        return zip(sources, np.split(read, ends[:-1], 1), strict=True)


def runs_in(mask: np.ndarray) -> list[slice]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return [slice(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True)]
