"""A plan bound to weights and a backend: the function from a step to its logits."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kvpass.debug import OpTimes
from kvpass.kernels.plan import Plan
from kvpass.kernels.selection import make_backend
from kvpass.kernels.step import Step
from kvpass.runtime.bound_plan import BoundPlan
from kvpass.runtime.cache.storage import KVStorage
from kvpass.runtime.position_table import PositionRows
from kvpass.runtime.streaming.rewrite import stream
from kvpass.weights.binding import bind_weights, constants_of


class Decoder:
    def __init__(
        self,
        plan: Plan,
        tensors: Mapping[str, Tensor],
        backend: str,
        device: torch.device,
        most_kv_bytes: int,
        weight_memory: int | None = None,
    ) -> None:
        self.plan = plan  # as it is stored; the backend has it rewritten
        bound = BoundPlan(plan, constants_of(plan, tensors, device))
        lookups = (i.kwargs for i in bound if i.op == "embedding" and i.kwargs["indices"] == plan.token_ids)
        self.vocabulary = min(len(bound.constants[lookup["table"]]) for lookup in lookups)
        self.streamed = stream(bound, weight_memory, backend, device)
        self.backend = make_backend(backend, bound.plan, device)
        weights = bind_weights(bound.plan, tensors, device, backend != "torch", bound.constants)
        for slot, tensor in weights.for_steps.items():
            self.backend.bind(slot, tensor)
        self.weight_bytes = weights.nbytes
        self.copied_weights = weights.copied
        # Whether the pool holds what the model's own transformers cache would. The self-check finds out.
        self.matches_own_cache = False
        self.kv = KVStorage(self.backend, most_kv_bytes)
        self.positions = PositionRows(self.backend, weights.for_position_table)

    def __call__(self, step: Step, times: OpTimes | None = None) -> Tensor:
        """Writes the step's KV, for which room must be reserved, and returns the wanted rows' logits."""
        self.positions.reserve(max(step.positions) + 1)
        self.backend.run(step, range(len(self.backend.plan.segments)), times)
        return self.backend.logits(step) if step.wanted else torch.empty(0, 0)
