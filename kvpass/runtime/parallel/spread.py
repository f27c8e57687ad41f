"""A plan whose layers lie on several devices: a backend for each pipeline stage, and copies between."""

import dataclasses
import functools
import itertools
import statistics
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from kvpass.kernels.backend import WHOLE, Backend, Bounds
from kvpass.kernels.ops import PagedOp
from kvpass.kernels.plan import Instruction, Plan, Var
from kvpass.kernels.selection import make_backend
from kvpass.kernels.step import Step
from kvpass.runtime.bound_plan import BoundPlan, computed_by_callback, matrices_read_by
from kvpass.system.debug import OpTimes
from kvpass.weights.packed_tensor import moved
from kvpass.weights.read_only import contents_of


def devices_of(bound: BoundPlan, main: torch.device) -> list[torch.device]:
    """For each segment, that which holds most of its weights."""
    devices = [main]
    for segment in bound.segments:
        sizes: Counter[torch.device] = Counter()
        for var in (var for i in segment for var in matrices_read_by(i) if var in bound.constants):
            contents = contents_of(bound.constants[var])
            sizes[main if contents.is_meta else contents.device] += contents.nbytes
        devices.append(max(sizes, key=sizes.__getitem__, default=devices[-1]))
    return devices[1:]


def _near_their_pools(bound: BoundPlan, devices: list[torch.device]) -> list[torch.device]:
    """A pool has one stage. The layers from its first reader to its last go where most of them lie."""
    readers: dict[Var, list[int]] = {}
    for index, segment in enumerate(bound.segments):
        for op in (i.op for i in segment if isinstance(i.op, PagedOp)):
            readers.setdefault(op.keys, []).append(index)
    tied = {index for own in readers.values() for index in range(own[0] + 1, own[-1] + 1)}
    starts = [index for index in range(len(devices) + 1) if index not in tied]
    runs = (devices[start:end] for start, end in itertools.pairwise(starts))
    return [statistics.mode(run) for run in runs for _ in run]


class SpreadBackend(Backend):
    def __init__(self, name: str, bound: BoundPlan, devices: list[torch.device]) -> None:
        super().__init__(name, bound.plan, devices[0], bound.faults)
        self._in_transit: dict[Var, Any] = {}
        runs = itertools.groupby(range(len(devices)), _near_their_pools(bound, devices).__getitem__)
        stages = [(device, list(indices)) for device, indices in runs]
        self.parts = [
            make_backend(name, self._part(bound, *stage), stage[0], bound.faults) for stage in stages
        ]
        self._stage_of: dict[Var | None, int] = {
            i.out: stage for stage, (_, own) in enumerate(stages) for at in own for i in bound.segments[at]
        }
        self._latest = self.parts[0]  # to have run
        self.variant = " and ".join(dict.fromkeys(part.variant for part in self.parts))
        self._variables = [{var for i in part.plan.instructions() for var in i.inputs} for part in self.parts]

    def bind(self, var: Var, tensor: Any) -> None:
        for part, variables in zip(self.parts, self._variables, strict=True):
            if var in variables:
                part.bind(var, moved(tensor, part.device))

    def bound(self, var: Var) -> Any:
        return next(
            part.bound(var) for part, own in zip(self.parts, self._variables, strict=True) if var in own
        )

    def run(self, step: Step, times: OpTimes | None = None, bounds: Bounds = WHOLE) -> None:
        after, up_to = bounds
        first, last = self._stage_of.get(after, 0), self._stage_of.get(up_to, len(self.parts) - 1)
        for stage in range(first, last + 1):
            own = Bounds(after if stage == first else None, up_to if stage == last else None)
            self._latest = self.parts[stage]
            self._latest.run(step, times, own)

    def read(self, var: Var, step: Step) -> Tensor:
        return self._latest.read(var, step)

    def logits(self, step: Step) -> Tensor:
        self._in_transit.clear()
        return self.parts[-1].logits(step).to(self.device)

    @property
    def ops_left_to_torch(self) -> list[str]:
        return sorted({op for part in self.parts for op in part.ops_left_to_torch})

    def _part(self, bound: BoundPlan, device: torch.device, indices: list[int]) -> Plan:
        segments = [list(bound.segments[index]) for index in indices]
        own = [instruction for segment in segments for instruction in segment]
        read = {var for instruction in own for var in instruction.inputs}
        earlier = (i for segment in bound.segments[: indices[0]] for i in segment)
        segments[0][:0] = [self._receiving(i, device) for i in earlier if i.out in read]
        later = {var for segment in bound.segments[indices[-1] + 1 :] for i in segment for var in i.inputs}
        segments[-1] += [
            bound.callback(functools.partial(self._in_transit.__setitem__, i.out), [i.out], i.on_wanted)
            for i in own
            if i.out in later
        ]
        plan = bound.plan
        activations = [i.out for segment in segments for i in segment if i.width]
        return dataclasses.replace(
            plan,
            segments=segments,
            layers=[layer for layer in plan.layers if layer.keys in read],
            logits=plan.logits if plan.logits in activations else activations[-1],
        )

    def _receiving(self, producer: Instruction, device: torch.device) -> Instruction:
        def receive() -> Any:
            value = self._in_transit[producer.out]
            return map_aggregate(value, lambda leaf: leaf.to(device) if isinstance(leaf, Tensor) else leaf)

        return computed_by_callback(producer, receive)
