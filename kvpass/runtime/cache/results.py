"""Results other than KV that are worth keeping, such as an image's features."""

import weakref
from collections import OrderedDict

from torch import Tensor

from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.cache.tiers.tier import Tier


class Results(Tier):
    """Within `cache_memory`, of which KV cannot take their share. The one used longest ago leaves first.

    Its caller holds the engine's lock.
    """

    def __init__(self, cache: PrefixCache, kind: str, share: float) -> None:
        # No cycle, so that the KV is freed as soon as its engine is.
        self._cache, self.kind, self._share = weakref.proxy(cache), kind, share
        self.reset()

    @staticmethod
    def of(cache: PrefixCache, kind: str, share: float) -> "Results":
        for tier in cache.budget.charged:
            if isinstance(tier, Results) and tier.kind == kind:
                return tier
        cache.budget.charged.append(results := Results(cache, kind, share))
        return results

    def reset(self) -> None:
        self._tensors: OrderedDict[bytes, Tensor] = OrderedDict()
        self.charged_bytes = 0

    def get(self, name: bytes) -> Tensor | None:
        if name in self._tensors:
            self._tensors.move_to_end(name)
        return self._tensors.get(name)

    def put(self, name: bytes, tensor: Tensor, most_bytes: int | None = None) -> None:
        """It must be no view of a larger one. If they would take more than `most_bytes`, older ones leave."""
        if self._cache.fingerprint is None:
            return
        self.charged_bytes += tensor.nbytes - getattr(self._tensors.pop(name, None), "nbytes", 0)
        self._tensors[name] = tensor
        while most_bytes is not None and self.charged_bytes > most_bytes:
            self.shrink(0, must=True)
        self._cache.shrink(1)

    def shrink(self, limit_bytes: int, must: bool) -> bool:
        if shrinks := self.charged_bytes > (0 if must else self._share * limit_bytes):
            self.charged_bytes -= self._tensors.popitem(last=False)[1].nbytes
        return shrinks
