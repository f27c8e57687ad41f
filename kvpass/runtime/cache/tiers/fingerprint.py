"""A digest of all that a token's KV depends on, but for the tokens."""

import sys
from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor

from kvpass.kernels.backend import NUMERICS_VERSION
from kvpass.kernels.faults import Faults
from kvpass.kernels.plan import Plan
from kvpass.kernels.plan_text import to_text
from kvpass.runtime.cache.tiers.block_file import FORMAT_VERSION
from kvpass.weights.digest import digest_of
from kvpass.weights.watch import Watch


def torch_platform() -> tuple[str, str, str]:
    """What the bits of torch's own results depend on: it picks its kernels for the CPU."""
    return torch.__version__, torch.backends.cpu.get_cpu_capability(), sys.byteorder


class Fingerprint:
    """Reads every weight. The plan stands for the model's code, its config and the KV's format."""

    def __init__(self, plan: Plan, variant: str, tensors: Mapping[str, Tensor], faults: Faults) -> None:
        platform = torch_platform()  # torch computes the position table
        self._code = repr((FORMAT_VERSION, NUMERICS_VERSION, variant, *platform)).encode() + to_text(plan)
        self._names, self._faults = list(plan.weights), faults
        self.read(tensors)

    def read(self, tensors: Mapping[str, Tensor]) -> None:
        """The weights, as they are now."""
        self.is_stale, self._weights = True, [tensors[name].detach() for name in self._names]
        self._watch = Watch(self._weights)
        self.digest = xxhash.xxh3_128_digest(self._code + digest_of(self._weights))
        self.is_stale = False

    def still_holds(self) -> bool:
        """A weight may have been edited while a call ran, or torch may have taken a kernel's place."""
        self.is_stale = self.is_stale or not self._watch.holds(self._weights)
        return not (self.is_stale or self._faults.has_any)
