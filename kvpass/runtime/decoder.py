"""A plan bound to weights and a backend: the function from a step to its logits."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kvpass.debug import OpTimes
from kvpass.kernels.backend import WHOLE, Backend, Bounds
from kvpass.kernels.plan import Plan, Slot
from kvpass.kernels.selection import make_backend
from kvpass.kernels.step import Step
from kvpass.runtime.bound_plan import BoundPlan
from kvpass.runtime.cache.spread_storage import SpreadStorage
from kvpass.runtime.cache.storage import KVStorage
from kvpass.runtime.parallel.ranks import ALONE, Ranks
from kvpass.runtime.parallel.sharding import shard
from kvpass.runtime.parallel.spread import SpreadBackend, devices_of
from kvpass.runtime.position_table import PositionRows
from kvpass.runtime.streaming.rewrite import look_up_in_files, stream
from kvpass.weights.binding import bind_weights, constants_of
from kvpass.weights.packed_tensor import contents_of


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
        # The first layer whose KV depends on other tokens.
        self.probed_layer = min(1, len(plan.layers) - 1)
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
        self.copied_weights = weights.copied
        # Whether the pool holds what the model's own transformers cache would. The self-check finds out.
        self.matches_own_cache = False
        # Whether the model itself puts `inputs_embeds` where the plan's embeddings are, once that is known.
        self.takes_embeddings: bool | None = None
        self.positions = PositionRows(self.backend, weights.for_position_table, bound.constants)

    def __call__(self, step: Step, times: OpTimes | None = None) -> Tensor:
        """Writes the step's KV, for which room must be reserved, and returns the wanted rows' logits."""
        self.positions.reserve(max(step.positions) + 1, step.is_long)
        subject = step.token_ids, step.positions, step.lengths, step.wanted, step.parents
        plan, first, rest = self.backend.plan, 0, WHOLE
        with self.ranks.computing(subject):
            if step.embeddings:
                assert plan.embeddings
                first, rest = self._run_up_to(plan.embeddings, step, times), Bounds(after=plan.embeddings)
                rows = [row for start, part in step.embeddings for row in range(start, start + len(part))]
                values = torch.cat([part for _, part in step.embeddings])
                self.backend.overwrite(plan.embeddings, step, rows, values)
            self.backend.run(step, range(first, len(plan.segments)), times, rest)
        return self.backend.logits(step) if step.wanted else torch.empty(0, 0)

    def probe(self, step: Step) -> None:
        """Writes the step's KV only as far as `probed_layer`."""
        self.positions.reserve(max(step.positions) + 1, step.is_long)
        stores = [i.out for i in self.backend.plan.instructions() if i.op == "store_kv"]
        with self.ranks.computing((step.token_ids, step.positions)):
            self._run_up_to(stores[self.probed_layer], step, None)

    def _run_up_to(self, result: Slot, step: Step, times: OpTimes | None) -> int:
        """Returns the segment in which it stopped."""
        segments = enumerate(self.backend.plan.segments)
        last = next(index for index, segment in segments if any(i.out == result for i in segment))
        self.backend.run(step, range(last + 1), times, Bounds(up_to=result))
        return last

    def read_kv(
        self, layer: int, blocks: list[int], sealed_blocks: list[int], length: int
    ) -> tuple[Tensor, Tensor]:
        """One layer's keys and values for one sequence, with the heads of all ranks."""
        keys, values = self.kv.read(layer, blocks, sealed_blocks, length)
        if self.ranks.count == 1:
            return keys, values
        with self.ranks.computing((layer, length)):
            return torch.cat([*self.ranks.gathered(keys)]), torch.cat([*self.ranks.gathered(values)])
