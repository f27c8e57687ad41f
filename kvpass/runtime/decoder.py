"""A plan bound to weights and a backend: the function from a step to its logits."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvpass.kernels.backend import WHOLE, Backend, Bounds
from kvpass.kernels.ops import Attend, Embedding, PagedOp, changed
from kvpass.kernels.ops.attention import with_values
from kvpass.kernels.plan import Instruction, Plan, Var
from kvpass.kernels.selection import make_backend
from kvpass.kernels.step import Step
from kvpass.runtime.bound_plan import BoundPlan
from kvpass.runtime.cache.state_storage import add_logs
from kvpass.runtime.cache.storage import BlockTable, KVStorage, windows_of
from kvpass.runtime.latent import expand_latent
from kvpass.runtime.parallel.spread import SpreadBackend, devices_of
from kvpass.runtime.position_table import PositionRows
from kvpass.runtime.queries import Queries
from kvpass.runtime.streaming.rewrite import stream
from kvpass.system.debug import OpTimes
from kvpass.system.forks import cached_property
from kvpass.upstream.cache_states import StatePlace
from kvpass.weights.binding import bind_weights, constants_of


class CacheLayout(NamedTuple):
    """Where the model's own transformers cache keeps what each of the plan's layers does."""

    kv: list[int]  # for attention, the cache's layer
    states: list[StatePlace]


class Decoder:
    def __init__(
        self,
        plan: Plan,
        tensors: Mapping[str, Tensor],
        backend: str,
        device: torch.device,
        max_kv_bytes: int,
        weight_memory: int | None = None,
    ) -> None:
        self.plan = plan  # as it is stored; the backend has it rewritten
        bound = BoundPlan(plan, constants_of(plan, tensors, device))
        # Its fingerprint reads these, and an offloaded model does not have them itself.
        self.tensors = tensors
        lookups = plan.ops(Embedding)
        # A multimodal model may first replace the ids that stand for an image.
        direct = [lookup for lookup in lookups if lookup.indices == plan.token_ids]
        tables = direct or [lookup for lookup in lookups if lookup.indices != plan.positions][:1]
        self.vocabulary = min(len(bound.constants[lookup.table]) for lookup in tables)
        self._rewrite(bound, backend, device, weight_memory)
        _assign_groups(bound)
        add_logs(bound)
        self.embedding_width = next((i.width for i in bound if i.out == bound.embeddings), None)
        self.backend: Backend
        if set(devices := devices_of(bound, device)) != {device}:
            self.backend = spread = SpreadBackend(backend, bound, devices)
            self.kv = KVStorage(spread.parts, max_kv_bytes)
        else:
            self.backend = make_backend(backend, bound.plan, device)
            self.kv = KVStorage([self.backend], max_kv_bytes)
        weights = bind_weights(bound.plan, tensors, device, backend != "torch", bound.constants)
        for var, tensor in weights.for_steps.items():
            self.backend.bind(var, tensor)
        self.weight_bytes = weights.nbytes
        # Whether the pool holds what the model's own transformers cache would. The self-check finds out.
        self.matches_own_cache = False
        self.own_cache = CacheLayout([], [])
        self.expands_latents = False  # for that cache, as remote code keeps heads in it
        self.recorded: tuple[str, ...] = ()  # digests of the ops that the model called when it was compiled
        self.probes: dict[object, Any] = {}  # what has since been found out by running its original code
        self.positions = PositionRows(self.backend, weights.for_position_table, bound.constants)
        self.times: OpTimes | None = None  # for the debug output

    def _rewrite(
        self, bound: BoundPlan, backend: str, device: torch.device, weight_memory: int | None
    ) -> None:
        self.streamed = stream(bound, weight_memory, backend, device)
        self.step_tokens = self.streamed.step_tokens

    def __call__(self, step: Step) -> Tensor:
        """Writes the step's KV, which must have room. The wanted rows' logits last until the next step."""
        return self._run(step, {})

    def watch(self, step: Step, layers: range) -> tuple[Tensor, list[Queries]]:
        """A copy of those, with these layers' queries."""
        seen: list[Queries] = []

        def note(op: Attend, size: int) -> None:
            q = self.backend.read(op.q, step)
            cos, sin = (var and self.backend.read(var, step) for var in (op.cos, op.sin))
            rotated = changed(op, cos=cos, sin=sin).rotate(q.unflatten(1, (-1, size)))
            if op.value_q:
                rotated = with_values(rotated, self.backend.read(op.value_q, step))
            slopes, sinks = (var and self.backend.bound(var) for var in (op.slopes, op.sinks))
            scoring = op.scoring._replace(slopes=slopes, sinks=sinks)
            seen.append(Queries(rotated.to(torch.float32, copy=True), scoring))

        pauses = {
            before.out: functools.partial(note, attend, self.plan.layers[layer].key_size)
            for layer, (before, attend) in enumerate(self._before_attention)
            if layer in layers
        }
        return self._run(step, pauses).clone(), seen

    def _run(self, step: Step, pauses: Mapping[Var, Callable[[], None]]) -> Tensor:
        """Each of the `pauses`, which are in the plan's order, is called once its var is computed."""
        self.positions.reserve(max(step.table_rows or step.positions) + 1)
        plan, after = self.backend.plan, None
        if step.embeddings and plan.embeddings:
            pauses = {plan.embeddings: functools.partial(self._overwrite, plan.embeddings, step), **pauses}
        for var, pause in pauses.items():
            self.backend.run(step, self.times, Bounds(after, var))
            pause()
            after = var
        self.backend.run(step, self.times, Bounds(after) if after else WHOLE)
        return self.backend.logits(step) if step.wanted else torch.empty(0, 0)

    def _overwrite(self, embeddings: Var, step: Step) -> None:
        activation = self.backend.read(embeddings, step)
        for row, values in step.embeddings:
            activation[row : row + len(values)] = values

    @cached_property
    def _before_attention(self) -> list[tuple[Instruction, Attend]]:
        plan = self.backend.plan
        before = {id(b.op): a for a, b in pairwise(plan.instructions())}
        return [(before[id(op)], op) for op in plan.first_readers()]

    def read_kv(self, layer: int, tables: Sequence[BlockTable], length: int) -> tuple[Tensor, Tensor]:
        """One layer's keys and values for one text, as the model's own cache has them."""
        return self.as_cached(layer, *self.kv.read(layer, tables, length))

    def as_cached(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """From the pool's form to that of the model's own cache."""
        if not self.is_latent(layer):
            return keys, values
        if self.expands_latents:
            return expand_latent(self.plan, self.tensors, self.plan.first_readers()[layer], keys, values)
        return values, keys  # transformers caches the latent as the keys

    def is_latent(self, layer: int) -> bool:
        return self._before_attention[layer][1].value_q is not None

    def over_all_heads(self, partial_sum: Tensor) -> Tensor:
        """From a sum over the heads that `kv` holds."""
        return partial_sum


def _assign_groups(bound: BoundPlan) -> None:
    """Gives each op that reads a layer's KV the block tables of that layer's group."""
    windows = windows_of(bound.layers)
    groups = {layer.keys: windows.index(layer.window) for layer in bound.layers}
    for segment in bound.segments:
        for index, instruction in enumerate(segment):
            if isinstance(op := instruction.op, PagedOp):
                segment[index] = dataclasses.replace(instruction, op=changed(op, group=groups[op.keys]))
