"""A plan bound to weights and a backend: the function from a step to its logits."""

import functools
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from kvpass.kernels.backend import Backend, Bounds
from kvpass.kernels.plan import Instruction, Plan, Slot
from kvpass.kernels.reference import rotate
from kvpass.kernels.selection import make_backend
from kvpass.kernels.step import Step
from kvpass.runtime.bound_plan import BoundPlan
from kvpass.runtime.cache.spread_storage import SpreadStorage
from kvpass.runtime.cache.storage import KVStorage
from kvpass.runtime.parallel.ranks import ALONE, Ranks
from kvpass.runtime.parallel.sharding import shard
from kvpass.runtime.parallel.spread import SpreadBackend, devices_of
from kvpass.runtime.position_table import PositionRows
from kvpass.runtime.queries import Queries
from kvpass.runtime.streaming.rewrite import look_up_in_files, stream
from kvpass.system.debug import OpTimes
from kvpass.system.forks import cached_property
from kvpass.weights.binding import bind_weights, constants_of
from kvpass.weights.read_only import contents_of


class Decoder:
    def __init__(
        self,
        plan: Plan,
        tensors: Mapping[str, Tensor],
        backend: str,
        device: torch.device,
        most_kv_bytes: int,
        weight_memory: int | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        self.ranks = ranks
        self.plan = plan  # as it is stored; the backend has it rewritten
        bound = BoundPlan(plan, constants_of(plan, tensors, device))
        # Its fingerprint reads these, and an offloaded model does not have them itself.
        self.tensors = tensors
        lookups = [i.kwargs for i in bound if i.op == "embedding"]
        # A multimodal model may first replace the ids that stand for an image.
        direct = [lookup for lookup in lookups if lookup["indices"] == plan.token_ids]
        tables = direct or [lookup for lookup in lookups if lookup["indices"] != plan.positions][:1]
        self.vocabulary = min(len(bound.constants[lookup["table"]]) for lookup in tables)
        share = None
        if ranks.count > 1:
            shard(bound, ranks, will_stream=weight_memory is not None)
            look_up_in_files(bound, backend, device)
            share = sum(contents_of(tensor).nbytes for tensor in bound.constants_in_use.values())
        self.streamed = stream(bound, weight_memory, backend, device)
        self.step_tokens = ranks.least("sizing its steps", self.streamed.step_tokens)
        self.embedding_width = next((i.width for i in bound if i.out == bound.embeddings), None)
        self.backend: Backend
        if set(devices := devices_of(bound, device)) != {device}:
            self.backend = spread = SpreadBackend(backend, bound, devices)
            self.kv: KVStorage = SpreadStorage(spread.parts, most_kv_bytes)
        else:
            self.backend = make_backend(backend, bound.plan, device)
            self.kv = KVStorage(self.backend, most_kv_bytes)
        weights = bind_weights(bound.plan, tensors, device, backend != "torch", bound.constants)
        for slot, tensor in weights.for_steps.items():
            self.backend.bind(slot, tensor)
        self.weight_bytes = share or weights.nbytes
        # Whether the pool holds what the model's own transformers cache would. The self-check finds out.
        self.matches_own_cache = False
        self.recorded: tuple[str, ...] = ()  # digests of the ops that the model called when it was compiled
        self.probes: dict[object, Any] = {}  # what has since been found out by running its original code
        self.positions = PositionRows(self.backend, weights.for_position_table, bound.constants)

    def __call__(self, step: Step, times: OpTimes | None = None, in_place: bool = False) -> Tensor:
        """Writes the step's KV, for which room must be reserved, and returns the wanted rows' logits.

        With `in_place` they are no copy, and the next step may overwrite them.
        """
        logits = self._run(step, times, {})
        return logits if in_place else logits.clone()

    def watch(self, step: Step, layers: range) -> tuple[Tensor, list[Queries]]:
        """The same, with these layers' queries."""
        seen: list[Queries] = []

        def note(given: dict[str, Any], size: int) -> None:
            q, cos, sin = (
                self.backend.read(given[name], step) if name in given else None
                for name in ("q", "cos", "sin")
            )
            assert q is not None
            order = given.get("first", ()), given.get("second", ())
            rotated = rotate(q.unflatten(1, (-1, size)), cos, sin, *order)
            seen.append(Queries(rotated.to(torch.float32, copy=True), given["scale"], given["window"]))

        pauses = {
            before.out: functools.partial(note, attend.kwargs, self.plan.layers[layer].key_size)
            for layer, (before, attend) in enumerate(self._before_attention)
            if layer in layers
        }
        return self._run(step, None, pauses).clone(), seen

    def _run(self, step: Step, times: OpTimes | None, pauses: Mapping[Slot, Callable[[], None]]) -> Tensor:
        """Each of the `pauses`, which are in the plan's order, is called once its slot is computed."""
        self.positions.reserve(max(step.positions) + 1, step.is_long)
        plan, first, after = self.backend.plan, 0, None
        if step.embeddings and plan.embeddings:
            pauses = {plan.embeddings: functools.partial(self._overwrite, plan.embeddings, step), **pauses}
        subject = step.token_ids, step.positions, step.lengths, step.wanted, step.parents
        with self.ranks.computing(subject):
            for slot, pause in pauses.items():
                last = self._segment_of[slot]
                self.backend.run(step, range(first, last + 1), times, Bounds(after, slot))
                pause()
                first, after = last, slot
            self.backend.run(step, range(first, len(plan.segments)), times, Bounds(after))
        return self.backend.logits(step) if step.wanted else torch.empty(0, 0)

    def _overwrite(self, embeddings: Slot, step: Step) -> None:
        activation = self.backend.read(embeddings, step)
        for row, values in step.embeddings:
            activation[row : row + len(values)] = values

    @cached_property
    def _segment_of(self) -> dict[Slot, int]:
        return {i.out: index for index, segment in enumerate(self.backend.plan.segments) for i in segment}

    @cached_property
    def _before_attention(self) -> list[tuple[Instruction, Instruction]]:
        return [pair for pair in pairwise(self.backend.plan.instructions()) if pair[1].op == "attend"]

    def read_kv(
        self, layer: int, blocks: list[int], sealed_blocks: list[int], length: int
    ) -> tuple[Tensor, Tensor]:
        """One layer's keys and values for one sequence, with the heads of all ranks."""
        keys, values = self.kv.read(layer, blocks, sealed_blocks, length)
        if self.ranks.count == 1:
            return keys, values
        with self.ranks.computing((layer, length)):
            return torch.cat([*self.ranks.gathered(keys)]), torch.cat([*self.ranks.gathered(values)])
