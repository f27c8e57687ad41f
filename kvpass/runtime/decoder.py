"""A plan bound to weights and a backend: the function from a step to its logits."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kvpass.debug import OpTimes
from kvpass.kernels.plan import Plan
from kvpass.kernels.selection import make_backend
from kvpass.kernels.step import Step
from kvpass.runtime.cache.storage import KVStorage
from kvpass.runtime.position_table import PositionRows
from kvpass.weights.binding import bind_weights


class Decoder:
    def __init__(
        self,
        plan: Plan,
        tensors: Mapping[str, Tensor],
        backend: str,
        device: torch.device,
        most_kv_bytes: int,
    ) -> None:
        self.plan = plan
        self.backend = make_backend(backend, plan, device)
        weights = bind_weights(plan, tensors, device, native=backend != "torch")
        for slot, tensor in weights.for_steps.items():
            self.backend.bind(slot, tensor)
        self.weight_bytes = weights.nbytes
        self.copied_weights = weights.copied
        # Whether the pool holds what the model's own transformers cache would. The self-check finds out.
        self.matches_own_cache = False
        self.kv = KVStorage(self.backend, most_kv_bytes)
        self.positions = PositionRows(self.backend, weights.for_position_table)
        lookups = (i.kwargs for i in plan.instructions() if i.op == "embedding")
        self.vocabulary = min(
            len(weights.for_steps[i["table"]]) for i in lookups if i["indices"] == plan.token_ids
        )

    def __call__(self, step: Step, times: OpTimes | None = None) -> Tensor:
        """Writes the step's KV, for which room must be reserved, and returns the wanted rows' logits."""
        self.positions.reserve(max(step.positions) + 1)
        self.backend.run(step, range(len(self.plan.segments)), times)
        return self.backend.logits(step) if step.wanted else torch.empty(0, 0)
