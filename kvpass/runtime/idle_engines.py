"""One `cache_memory` for the engines of all of a model's adapters."""

from collections.abc import Sequence

from kvpass.runtime.cache.tiers.tier import Tier
from kvpass.runtime.engine import Engine

_SHARE_OF_LIMIT = 0.5


class IdleEngines(Tier):
    """Their KV, as a charge on the running engine's budget. The longest idle gives way first."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self._engines = engines

    @property
    def charged_bytes(self) -> int:  # type: ignore[override]
        return sum(engine.lookup.cache.budget.used_bytes for engine in self._engines)

    def shrink(self, limit_bytes: int, must: bool) -> bool:
        before = self.charged_bytes
        for engine in self._engines if must or before > _SHARE_OF_LIMIT * limit_bytes else ():
            with engine.exclusive() as cache:
                cache.shrink(max(0, cache.budget.limit() - cache.budget.used_bytes) + 1)
            if self.charged_bytes < before:
                return True
        return False


def share_budget(engines: Sequence[Engine]) -> None:
    """The last runs from now on. Only it ever takes another's lock, so no two wait for each other."""
    for engine in engines:
        with engine.exclusive() as cache:
            charged = [tier for tier in cache.budget.charged if not isinstance(tier, IdleEngines)]
            is_running = engine is engines[-1] and len(engines) > 1
            cache.budget.charged = charged + [IdleEngines(engines[:-1])] * is_running
