"""One rank's share of a decoder."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kvpass.kernels.plan import Var
from kvpass.kernels.step import Step
from kvpass.runtime.bound_plan import BoundPlan
from kvpass.runtime.cache.storage import BlockTable
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.parallel.ranks import Ranks
from kvpass.runtime.parallel.sharding import shard
from kvpass.runtime.streaming.rewrite import look_up_in_files
from kvpass.weights.read_only import contents_of


class ShardedDecoder(Decoder):
    def __init__(self, ranks: Ranks, *arguments: Any) -> None:
        self.ranks = ranks
        super().__init__(*arguments)
        self.weight_bytes, self.is_plain = self._share_bytes, False

    def _rewrite(
        self, bound: BoundPlan, backend: str, device: torch.device, weight_memory: int | None
    ) -> None:
        shard(bound, self.ranks, will_stream=weight_memory is not None)
        look_up_in_files(bound, backend, device)
        self._share_bytes = sum(contents_of(tensor).nbytes for tensor in bound.constants_in_use.values())
        super()._rewrite(bound, backend, device, weight_memory)
        self.step_tokens = self.ranks.least("sizing its steps", self.step_tokens)

    def _run(self, step: Step, pauses: Mapping[Var, Callable[[], None]]) -> Tensor:
        with self.ranks.computing((step.token_ids, step.positions, step.lengths, step.wanted, step.parents)):
            return super()._run(step, pauses)

    def read_kv(self, layer: int, tables: Sequence[BlockTable], length: int) -> tuple[Tensor, Tensor]:
        keys, values = super().read_kv(layer, tables, length)
        if self.is_latent(layer):  # each rank has it whole
            return keys, values
        with self.ranks.computing((layer, length)):
            return torch.cat([*self.ranks.gathered(keys)]), torch.cat([*self.ranks.gathered(values)])

    def over_all_heads(self, partial_sum: Tensor) -> Tensor:
        with self.ranks.computing("a sum over all heads"):
            return self.ranks.summed(partial_sum)
