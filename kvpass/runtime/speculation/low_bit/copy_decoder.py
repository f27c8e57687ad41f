"""A decoder's plan on the copy's matrices. All else is the decoder's own, its pools too."""

import dataclasses

from torch import Tensor

from kvpass.kernels.backend import Backend
from kvpass.kernels.ops import Linear, changed
from kvpass.kernels.packed import PANEL, PackedMatrix, round_up
from kvpass.kernels.plan import Var
from kvpass.kernels.selection import make_backend
from kvpass.kernels.step import Step
from kvpass.runtime.bound_plan import BoundPlan
from kvpass.runtime.speculation.step_costs import StepCosts

MAX_ROWS = 8  # of one request in a step
_HEAD_SIZES, _SHORTEST_HEAD = 4, 8192


class CopyDecoder:
    """Its head may end early, since vocabularies list common tokens first (FR-Spec, Zhao et al., 2025)."""

    def __init__(self, target: Backend, packed: dict[Var, PackedMatrix]) -> None:
        self._target, self._packed = target, packed
        self._backends: dict[int, tuple[Backend, list[Var]]] = {}  # with the vars that it shares
        self._seen: dict[int, int] = {}  # for each backend, how often the target had bound by then
        self.costs: dict[int, StepCosts] = {}  # by the requests in a step, and then by the rows of each
        head = target.plan.segments[-1][-1]
        self.width = next(i.width for i in target.plan.instructions() if i.out == target.plan.logits)
        # For each size of the head, the share of a step's bytes that is left.
        self.head_sizes = {self.width: 1.0}
        is_plain = type(head.op) is Linear and head.op.bias is head.op.residual is None
        if (
            head.out == target.plan.logits
            and is_plain
            and len(head.factors) == 1
            and head.factors[0] in packed
        ):
            share = len(packed[head.factors[0]].data) / sum(len(matrix.data) for matrix in packed.values())
            sizes = (round_up(self.width >> halved, PANEL) for halved in range(1, _HEAD_SIZES))
            self.head_sizes |= {n: 1 - share * (1 - n / self.width) for n in sizes if n >= _SHORTEST_HEAD}

    def has_run(self, head_size: int) -> bool:
        """The first step with a head takes several times as long."""
        return head_size in self._seen

    def __call__(self, step: Step, head_size: int) -> Tensor:
        """The logits of so many tokens. They last until the next step."""
        if head_size not in self._backends:
            self._backends[head_size] = self._backend_with(head_size)
        backend, shared = self._backends[head_size]
        if self._seen.get(head_size) != self._target.bindings:  # a pool has grown, say
            for var in shared:
                if (tensor := self._target.bound(var)) is not backend.bound(var):
                    backend.bind(var, tensor)
            self._seen[head_size] = self._target.bindings
        backend.run(step)
        return backend.logits(step)

    def _backend_with(self, head_size: int) -> tuple[Backend, list[Var]]:
        target = self._target
        bound = BoundPlan(target.plan, {})
        own = {var: bound.constant(matrix) for var, matrix in self._packed.items()}
        for segment in bound.segments:
            for index, instruction in enumerate(segment):
                if instruction.factors and own.keys() >= set(instruction.factors):
                    op = changed(instruction.op, weights=[own[var] for var in instruction.factors])
                    segment[index] = dataclasses.replace(instruction, op=op)
        if head_size < self.width:
            [var] = (head := bound.segments[-1][-1]).factors
            bound.constants[var] = bound.constants[var].narrowed(0, head_size)
            bound.segments[-1][-1] = dataclasses.replace(head, width=head_size)

        backend = make_backend(target.name, bound.plan, target.device, target.faults)
        shared = list(bound.plan.bound_vars() - bound.constants.keys())
        for var, tensor in (bound.constants | {var: target.bound(var) for var in shared}).items():
            backend.bind(var, tensor)
        return backend, shared
