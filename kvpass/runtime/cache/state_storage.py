"""The tensors behind recurrent layers' states, and behind the log of what draft tokens gave those layers."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvpass.kernels import ops
from kvpass.kernels.backend import Backend
from kvpass.kernels.ops.recurrent import Mixer, StoreRows
from kvpass.kernels.plan import BlockPart, Instruction, Plan, Var
from kvpass.kernels.selection import make_backend
from kvpass.kernels.step import Step
from kvpass.runtime.bound_plan import BoundPlan
from kvpass.runtime.cache.layer_pool import LayerPool
from kvpass.runtime.cache.stream_order import StreamOrder

# A recurrent group's two kinds of block, in the places of exact and of sealed ones.
STATE, LOG = False, True


def add_logs(bound: BoundPlan) -> None:
    """mixer(inputs)  ->  store_rows(inputs, log); mixer(inputs)"""
    for segment in bound.segments:
        for index, instruction in reversed(list(enumerate(segment))):
            if isinstance(op := instruction.op, Mixer):
                store = StoreRows(
                    sources=[vars(op)[name] for name in op.inputs], log=bound.new_var(), step=op.step
                )
                segment.insert(index, Instruction(store, bound.new_var()))


class _Layer(NamedTuple):
    mixer: Mixer
    log: Var
    widths: list[int]  # of its inputs

    @property
    def exact_parts(self) -> tuple[BlockPart]:
        return (BlockPart(self.mixer.state, tuple(self.mixer.shape), torch.float32, 0),)

    @property
    def sealed_part(self) -> BlockPart:
        return BlockPart(self.log, (sum(self.widths),), torch.float32, 0)


class StatePool(LayerPool):
    """Those of one device. A block of the log is one token's, with all layers."""

    def __init__(self, backend: Backend, group: int, max_bytes: int) -> None:
        plan = backend.plan
        widths = {instruction.out: instruction.width for instruction in plan.instructions()}
        self.layers = [
            _Layer(mixer, store.log, [widths[source] for source in store.sources])
            for mixer, store in zip(plan.ops(Mixer), plan.ops(StoreRows), strict=True)
        ]
        super().__init__(backend, group, self.layers, max_bytes)
        self._replayer = make_backend(
            backend.name, _replay_plan(plan, self.layers), backend.device, backend.faults
        )
        replayed = self._replayer.plan
        own = {plan.token_ids, plan.step, *(instruction.out for instruction in replayed.instructions())}
        # The pools and the weights, as the replayer has them.
        self._replayed_on: dict[Var, Any] = dict.fromkeys(
            {var for i in replayed.instructions() for var in i.inputs} - own
        )

    def replay(self, step: Step) -> None:
        for var, tensor in self._replayed_on.items():
            if (latest := self._backend.bound(var)) is not tensor:
                self._replayer.bind(var, latest)
                self._replayed_on[var] = latest
        self._replayer.run(step)


def _replay_plan(plan: Plan, layers: Sequence[_Layer]) -> Plan:
    """The very same ops, and so the same bits, on inputs that are looked up in the log by the step's ids."""
    taken = (var for i in plan.instructions() for var in (i.out, *i.inputs))
    fresh = map(Var, itertools.count(1 + max(var.index for var in (*taken, plan.token_ids, plan.positions))))

    def instructions(layer: _Layer) -> Iterator[Instruction]:
        lookup = ops.Embedding(table=layer.log, indices=plan.token_ids)
        yield (row := Instruction(lookup, next(fresh), sum(layer.widths)))
        inputs: dict[str, Any] = {}
        starts = itertools.accumulate(layer.widths, initial=0)
        for name, start, width in zip(layer.mixer.inputs, starts, layer.widths, strict=False):
            inputs[name] = next(fresh)
            yield Instruction(ops.Narrow(x=row.out, start=start, width=width), inputs[name], width)
        # Nothing reads the result, so any query will do.
        inputs |= {query: inputs[key] for query, key in layer.mixer.queries.items()}
        yield Instruction(ops.changed(layer.mixer, **inputs), next(fresh), layer.mixer.out_width())

    program = [instruction for layer in layers for instruction in instructions(layer)]
    return dataclasses.replace(plan, segments=[program], layers=[], logits=program[-1].out, embeddings=None)


class StateStorage:
    """On all devices. To a tier it is what `KVStorage` is, with a state for a block."""

    def __init__(self, backends: Sequence[Backend], group: int, max_bytes: int, order: StreamOrder) -> None:
        self.pools = [StatePool(backend, group, max_bytes) for backend in backends if backend.plan.ops(Mixer)]
        self.group, self._order = group, order

    def replay(self, step: Step) -> None:
        """Takes tokens of the log into states. The step's ids are their blocks there."""
        for pool in self.pools:
            pool.replay(step)

    def read(self, block: int) -> list[Tensor]:
        """Each mixer's state, in place, in transformers' order."""
        mixers = ((pool, layer.mixer) for pool in self.pools for layer in pool.layers)
        return [mixer.in_cache_order(pool.tensors[mixer.state][block]) for pool, mixer in mixers]

    def rows(self, blocks: Sequence[int], sealed: bool) -> list[Tensor]:
        return [pool.row(STATE, *blocks) for pool in self.pools]

    def packed_bytes(self, sealed: bool, tokens: int) -> int:
        return sum(pool.block_bytes[STATE] for pool in self.pools)

    def pack(self, blocks: Sequence[int], sealed: bool, tokens: int) -> np.ndarray:
        there = self.rows(blocks, sealed)  # first, as the blocks may be moving to a larger arena
        self._order.catch_up()
        rows = [row.cpu().numpy() for row in there]
        return rows[0] if len(rows) == 1 else np.concatenate(rows)

    def unpack(self, block: int, payload: np.ndarray | list[Tensor]) -> None:
        targets = self.rows([block], STATE)
        if isinstance(payload, np.ndarray):
            payload = list(torch.from_numpy(payload).split(list(map(len, targets))))
        for target, source in zip(targets, payload, strict=True):
            target.copy_(source, non_blocking=target.is_cuda and source.is_pinned())
