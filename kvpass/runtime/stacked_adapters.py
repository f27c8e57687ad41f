"""linear(x, [an adapter's matrix])  ->  expert_linear(x, [all adapters' matrices], the row's adapter)

So requests for different adapters share a step, and with it one reading of the base model's weights.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kvpass.errors import Unsupported
from kvpass.kernels import ops
from kvpass.kernels.plan import Instruction
from kvpass.kernels.step import Patch
from kvpass.runtime.bound_plan import BoundPlan
from kvpass.runtime.cache.prefix import refined
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.position_table import MAX_POSITIONS
from kvpass.runtime.request import Request
from kvpass.weights.binding import constants_of
from kvpass.weights.digest import digest_of

_NO_ADAPTER = -1.0  # a choice that is no expert's number yields zeros


class StackedDecoder(Decoder):
    def __init__(self, adapters: Sequence[Mapping[str, Tensor]], *arguments: Any) -> None:
        """Each adapter has its own values for the same weights of the plan. Zeros in them mean no adapter."""
        self._adapters = adapters
        self._digests = [digest_of(adapter.values()) for adapter in adapters]
        super().__init__(*arguments)
        del self._adapters

    def choose(self, request: Request, adapter: int) -> None:
        """For a request that has not run yet."""
        choice = torch.full((1, 1), float(adapter), device=self.kv.device).expand(MAX_POSITIONS, 1)
        patches = [*request.overlay.patches, Patch(self._chosen, 0, choice)]
        request.overlay = dataclasses.replace(request.overlay, patches=patches)
        request.salt, request.allows_chunks = refined(request.salt, self._digests[adapter]), False

    def _rewrite(
        self, bound: BoundPlan, backend: str, device: torch.device, weight_memory: int | None
    ) -> None:
        plan = self.plan
        differing = plan.derived_from(
            {plan.weights[name] for name in self._adapters[0] if name in plan.weights}
        )
        values = [constants_of(plan, {**self.tensors, **adapter}, device) for adapter in self._adapters]
        self._chosen, of_wanted = bound.new_var(), bound.new_var()

        def stacked(instruction: Instruction) -> Instruction:
            op = instruction.op
            if differing.isdisjoint(instruction.inputs):
                return instruction
            if not (
                type(op) is ops.Linear and op.bias is op.residual is None and differing.issuperset(op.weights)
            ):
                raise Unsupported("the model uses an adapted matrix otherwise than to multiply by it")
            stack = torch.stack([torch.cat([own[var] for var in op.weights]) for own in values])
            chosen = of_wanted if instruction.on_wanted else self._chosen
            experts = ops.ExpertLinear(
                x=op.x,
                weights=[bound.constant(stack)],
                chosen=chosen,
                experts=len(stack),
                activation=op.activation,
            )
            return dataclasses.replace(instruction, op=experts)

        bound.segments = [list(map(stacked, segment)) for segment in bound.segments]
        first = next(instruction for instruction in bound if instruction.width)
        none = ops.Pointwise(sources=[first.out], terms=[["number", _NO_ADAPTER]], outputs=1)
        _insert_after(bound, first, Instruction(none, self._chosen, 1))
        if any(of_wanted in instruction.inputs for instruction in bound):
            selecting = next(instruction for instruction in bound if instruction.on_wanted)
            _insert_after(
                bound,
                selecting,
                Instruction(ops.SelectRows(x=self._chosen, step=plan.step), of_wanted, 1, True),
            )
        super()._rewrite(bound, backend, device, weight_memory)


def _insert_after(bound: BoundPlan, earlier: Instruction, instruction: Instruction) -> None:
    for segment in bound.segments:
        if (at := next((at for at, own in enumerate(segment) if own is earlier), None)) is not None:
            segment.insert(at + 1, instruction)
