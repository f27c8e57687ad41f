"""The cache's bookkeeping alone, on blocks that take no memory."""

import random
import time
from statistics import median
from typing import Any

from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache.lookup import Lookup
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.request import Request

_BLOCKS_A_PROMPT, _PROMPTS_A_ROUND = 10, 50


class _NoStorage:
    windows, block_bytes, is_quantised, gives_back = (0,), ((1, 0),), False, True

    def reserve(self, *_: Any) -> None:
        pass

    discard = copy = reserve


class _FullCache:
    def __init__(self, blocks: int) -> None:
        self._cache = PrefixCache(_NoStorage(), blocks, b"")
        self._lookup, self._prompts = Lookup(self._cache), 0
        self._kept = blocks // _BLOCKS_A_PROMPT // 2
        self._serve_new(blocks // _BLOCKS_A_PROMPT)

    def hits(self) -> float:
        return self._serve(random.sample(range(self._prompts - self._kept, self._prompts), _PROMPTS_A_ROUND))

    def misses(self) -> float:
        return self._serve_new(_PROMPTS_A_ROUND)

    def _serve_new(self, count: int) -> float:
        self._prompts += count
        return self._serve(list(range(self._prompts - count, self._prompts)))

    def _serve(self, numbers: list[int]) -> float:
        """Microseconds a block."""
        seconds = 0.0
        for number in numbers:
            request = Request([number * 2654435761 % 2**32] * (_BLOCKS_A_PROMPT * BLOCK_SIZE))
            start = time.perf_counter()
            self._lookup.attach(request)
            self._cache.advance(request, len(request.tokens))
            self._cache.release(request)
            seconds += time.perf_counter() - start
        return 1e6 * seconds / (len(numbers) * _BLOCKS_A_PROMPT)


def microseconds_a_block(sizes: list[int], rounds: int) -> dict[int, tuple[float, float]]:
    """For caches of these many blocks: on a hit, and on a miss that evicts."""
    caches = {size: _FullCache(size) for size in sizes}
    hits = [[cache.hits() for cache in caches.values()] for _ in range(rounds)]
    misses = [[cache.misses() for cache in caches.values()] for _ in range(rounds)]
    medians = (map(median, zip(*times, strict=True)) for times in (hits, misses))
    return dict(zip(sizes, zip(*medians, strict=True), strict=True))
