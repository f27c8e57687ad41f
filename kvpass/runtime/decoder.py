"""A plan bound to weights and a backend: the function from a step to its logits."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence, Set
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from kvpass.errors import Unsupported
from kvpass.kernels.backend import WHOLE, Backend, Bounds
from kvpass.kernels.ops import Attend, Embedding, PagedOp, changed
from kvpass.kernels.ops.attention import with_values
from kvpass.kernels.plan import Instruction, Plan, Var
from kvpass.kernels.selection import make_backend
from kvpass.kernels.step import Step, Watch
from kvpass.runtime.bound_plan import BoundPlan
from kvpass.runtime.cache.state_storage import add_logs
from kvpass.runtime.cache.storage import BlockTable, KVStorage, windows_of
from kvpass.runtime.latent import expand_latent
from kvpass.runtime.overlay import apply_patches
from kvpass.runtime.parallel.spread import SpreadBackend, devices_of
from kvpass.runtime.position_table import PositionRows
from kvpass.runtime.queries import Queries
from kvpass.runtime.streaming.rewrite import stream
from kvpass.system.debug import OpTimes
from kvpass.system.forks import cached_property
from kvpass.upstream.cache_states import StatePlace
from kvpass.weights.binding import bind_weights, constants_of

Answer = TypeVar("Answer")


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
        own = set(bound.constants)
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
        self.logits_width = next(i.width for i in plan.instructions() if i.out == plan.logits)
        self.backend: Backend
        if set(devices := devices_of(bound, device)) != {device}:
            self.backend = spread = SpreadBackend(backend, bound, devices)
            self.kv = KVStorage(spread.parts, max_kv_bytes)
        else:
            self.backend = make_backend(backend, bound.plan, device, bound.faults)
            self.kv = KVStorage([self.backend], max_kv_bytes)
        # Then the backend reads the plan's own constants, and not shards of them, or a ring's buffers.
        self.is_plain = own == bound.constants.keys() and not isinstance(self.backend, SpreadBackend)
        self._rewritten, self._device, self.backend_name = bound.plan, device, backend
        self._saved: dict[Var, int] = {}
        self._places: dict[Var, object] = {}
        self._bind(bound.constants, None)
        # Whether the pool holds what the model's own transformers cache would. The self-check finds out.
        self.matches_own_cache = False
        self.own_cache = CacheLayout([], [])
        self.expands_latents = False  # for that cache, as remote code keeps heads in it
        self.recorded: tuple[str, ...] = ()  # digests of the ops that the model called when it was compiled
        self.fixed: dict[str, bytes] = {}  # digests of the weights for whose values alone it is known to hold
        self.probes: dict[object, Any] = {}  # what has since been found out by running its original code
        self.times: OpTimes | None = None  # for the debug output

    def rebind(self, tensors: Mapping[str, Tensor], changed: Set[str]) -> None:
        """Takes new values for a plain decoder's weights. Raises Unsupported if the code branches on one."""
        self.tensors = tensors
        weights = {var: tensors[name] for name, var in self.plan.weights.items() if name in changed}
        derived = self.plan.derived_from(weights)
        # Most are read where they lie, so an optimizer's step leaves nothing to do for them.
        if stale := {v for v in derived if v not in weights or self._places.get(v) != _place(weights[v])}:
            self._bind(constants_of(self.plan, tensors, self._device), stale)

    def _bind(self, constants: Mapping[Var, Any], only: Set[Var] | None) -> None:
        is_native = self.backend_name != "torch"
        weights = bind_weights(self._rewritten, self.tensors, self._device, is_native, constants, only)
        for var, tensor in weights.for_steps.items():
            self.backend.bind(var, tensor)
        self._saved = {var: size for var, size in self._saved.items() if var not in weights.for_steps}
        self.weight_bytes = weights.nbytes - sum(self._saved.values())
        self._saved |= weights.saved
        if only is None or not only.isdisjoint(weights.for_position_table):
            self.positions = PositionRows(self.backend, weights.for_position_table, constants)
        self._places |= {
            v: _place(t) for v, t in weights.for_steps.items() if v not in weights.for_position_table
        }

    def _rewrite(
        self, bound: BoundPlan, backend: str, device: torch.device, weight_memory: int | None
    ) -> None:
        self.streamed = stream(bound, weight_memory, backend, device)
        self.step_tokens = self.streamed.step_tokens

    def __call__(self, step: Step) -> Tensor:
        """Writes the step's KV, which must have room. The wanted rows' logits last until the next step."""
        pauses: dict[Var, Callable[[], None]] = {}
        for layer, (before, _) in enumerate(self._before_attention) if step.watches else ():
            if watches := [watch for watch in step.watches if layer in watch.layers]:
                pauses[before.out] = functools.partial(self._note_queries, step, watches, layer)
        if (hidden := step.hidden) is not None and step.wanted and (var := self.head_input) is not None:
            pauses[var] = lambda: hidden.append(self.backend.read(var, step).clone())
        return self._run(step, pauses)

    def head(self, hidden: Tensor) -> Tensor:
        """The logits of a step's hidden states, with that step's bits. They last until the next step."""
        assert self.head_input is not None
        rows = len(hidden)
        step = Step([0] * rows, [0] * rows, [rows], [[]], list(range(rows)))
        self.backend.write(self.head_input, step, hidden)
        self.backend.run(step, bounds=Bounds(self.head_input))
        return self.backend.logits(step)

    @cached_property
    def head_input(self) -> Var | None:
        """The last activation from which alone a product gives the logits."""
        turns, read, has_product = self._turns, set[Var](), False
        for var, (_, instruction) in reversed(turns.items()) if self.is_plain else ():
            if not instruction.on_wanted or isinstance(instruction.op, PagedOp):
                break
            if has_product and read == {var} and instruction.width:
                return var
            read = read - {var} | {own for own in instruction.inputs if own in turns}
            has_product |= bool(instruction.factors) and instruction.width >= self.vocabulary
        return None

    def watch(self, step: Step, layers: range) -> tuple[Tensor, list[Queries]]:
        """A copy of the step's logits, with these layers' queries."""
        watch = Watch(range(len(step.token_ids)), layers, [])
        return self(dataclasses.replace(step, watches=[watch])).clone(), watch.seen

    def _note_queries(self, step: Step, watches: Sequence[Watch], layer: int) -> None:
        op = self._before_attention[layer][1]
        slopes, sinks = (var and self.backend.bound(var) for var in (op.slopes, op.sinks))
        for rows, _, seen in watches:
            own = slice(rows.start, rows.stop)
            q = self.backend.read(op.q, step)[own].unflatten(1, (-1, self.plan.layers[layer].key_size))
            cos, sin, value_q = (v and self.backend.read(v, step)[own] for v in (op.cos, op.sin, op.value_q))
            rotated = changed(op, cos=cos, sin=sin).rotate(q)
            rotated = rotated if value_q is None else with_values(rotated, value_q)
            scoring = op.scoring._replace(slopes=slopes, sinks=sinks)
            seen.append(Queries(rotated.to(torch.float32, copy=True), scoring))

    def _run(self, step: Step, pauses: Mapping[Var, Callable[[], None]]) -> Tensor:
        """Each of the `pauses`, which are in the plan's order, is called once its var is computed."""
        self.positions.reserve(max(step.table_rows or step.positions) + 1)
        after, current, turns = None, step, dict[Var, Step]()
        if step.looks_ahead_only_in_windows:
            pairs = pairwise(self.backend.plan.instructions())
            turns = {a.out: step.for_layer(b.op.window) for a, b in pairs if isinstance(b.op, Attend)}
        if step.patches or turns:
            more: dict[Var, Callable[[], None]] = {
                var: functools.partial(self._patch, var, step)
                for var in (*turns, *(p.var for p in step.patches))
            }
            pauses = dict(sorted({**more, **pauses}.items(), key=lambda pause: self._turns[pause[0]][0]))
        for var, pause in pauses.items():
            self.backend.run(current, self.times, Bounds(after, var))
            pause()
            after, current = var, turns.get(var, current)
        self.backend.run(current, self.times, Bounds(after) if after else WHOLE)
        return self.backend.logits(step) if step.wanted else torch.empty(0, 0)

    def _patch(self, var: Var, step: Step) -> None:
        is_computed = not (instruction := self._turns[var][1]).on_wanted or step.wanted
        if is_computed and any(patch.var == var for patch in step.patches):
            apply_patches(step, instruction, self.backend.read(var, step))

    @cached_property
    def _turns(self) -> dict[Var, tuple[int, Instruction]]:
        return {i.out: (turn, i) for turn, i in enumerate(self.backend.plan.instructions())}

    def probe(self, *question: object, run: Callable[[], Answer]) -> Answer:
        """What `run` finds out about the original code. It runs once, even if it is Unsupported."""
        if question not in self.probes:
            try:
                self.probes[question] = run()
            except Unsupported as cause:
                self.probes[question] = copy.copy(cause)  # without the frames, and all that they hold
                raise
        if isinstance(answer := self.probes[question], Unsupported):
            raise copy.copy(answer)
        return answer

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


def _place(tensor: Any) -> object:
    return (tensor.data_ptr(), tensor.dtype) if type(tensor) in (Tensor, torch.nn.Parameter) else object()


def _assign_groups(bound: BoundPlan) -> None:
    """Gives each op that reads a layer's KV the block tables of that layer's group."""
    windows = windows_of(bound.layers)
    groups = {layer.keys: windows.index(layer.window) for layer in bound.layers}
    for segment in bound.segments:
        for index, instruction in enumerate(segment):
            if isinstance(op := instruction.op, PagedOp):
                segment[index] = dataclasses.replace(instruction, op=changed(op, group=groups[op.keys]))
