"""The look-up for a model with recurrent layers, which can go on only where a checkpoint stands."""

from collections.abc import Collection
from itertools import takewhile

from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache.groups.checkpoints import key_of
from kvpass.runtime.cache.groups.recurrent import Recurrent
from kvpass.runtime.cache.index import BlockKey
from kvpass.runtime.cache.lookup import Lookup, served_by, usable_tokens
from kvpass.runtime.cache.prefix import block_tokens
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.cache.reuse import Reuse
from kvpass.runtime.cache.tiers.tier import Hit
from kvpass.runtime.request import Request


class StateLookup(Lookup):
    def __init__(self, cache: PrefixCache, group: Recurrent) -> None:
        super().__init__(cache)
        self._group, self.state_tiers = group, group.checkpoints.tiers

    def had_better_wait(self, request: Request, running: Collection[Request]) -> bool:
        """Those that it waits for will leave a checkpoint where it parts from them."""
        cached, waits = len(self._served(request)[1]), False
        for other in running:
            end = min(usable_tokens(request), len(other.tokens), other.shared_tokens) // BLOCK_SIZE
            if other.salt == request.salt and max(cached, other.computed // BLOCK_SIZE) < end:
                common = _common_blocks(request, other, end)
                if max(cached, other.computed // BLOCK_SIZE) < common:
                    self._group.want(other, common)
                    waits = True
        return waits

    def _find(self, request: Request) -> Reuse:
        cache, in_memory = self.cache, len(self._served(request)[1])
        loaded = self._load(request, more_than=in_memory) if self.state_tiers else None
        known = self._known(request)
        if loaded is None:
            cache.attach(request, served_by(cache.groups, request, known))
        start = request.computed
        from_disk = start - in_memory * BLOCK_SIZE if loaded and loaded.is_from_disk else 0
        if len(known) * BLOCK_SIZE > start:
            self._group.want(request, len(known))
            cache.sequences[request].known = len(known) * BLOCK_SIZE
            return Reuse(start, from_disk, "state", start)
        parent, tokens = cache.parent_of(request, len(known)), block_tokens(request.tokens, len(known))
        is_evicted = (
            parent and not request.client and cache.index.evicted_tokens(parent, tokens) == BLOCK_SIZE
        )
        return Reuse(start, from_disk, "off" if parent is None else "evicted" if is_evicted else "new", start)

    def _load(self, request: Request, more_than: int) -> Hit | None:
        """Attaches the request at the last checkpoint in a tier that has all its KV, if there is one."""
        cache, keys = (
            self.cache,
            list(
                self._keys(
                    request,
                    request.overlay.before_block(0, self._root(request)),
                    range(usable_tokens(request) // BLOCK_SIZE),
                )
            ),
        )
        while len(keys) > more_than:
            if (hit := self._fetch(keys[-1])) is None:
                keys.pop()
                continue
            cache.attach(request, served_by(cache.paged, request, self._known(request)[: len(keys)]))
            end = len(keys) * BLOCK_SIZE
            cache.allocate(request, request.computed + 1)
            if cache.paged:
                self._load_from_tiers(request, end)
            else:
                cache.advance(request, end)
            if request.computed == end and len(entries := cache.sequences[request].entries) == len(keys):
                self._group.states.unpack(self._group.block_of(request), hit.payload)
                self._group.keep_state(request, entries[-1])
                return hit
            del keys[min(request.computed // BLOCK_SIZE, len(keys) - 1) :]
            cache.release(request, keep=False)
        return None

    def _fetch(self, key: BlockKey) -> Hit | None:
        return next(filter(None, (tier.fetch(key_of(key)) for tier in self.state_tiers)), None)


def _common_blocks(first: Request, second: Request, most: int) -> int:
    def is_common(index: int) -> bool:
        run, marks = slice(index * BLOCK_SIZE, (index + 1) * BLOCK_SIZE), first.overlay.marks
        return first.tokens[run] == second.tokens[run] and marks.get(index) == second.overlay.marks.get(index)

    return sum(1 for _ in takewhile(is_common, range(most)))
