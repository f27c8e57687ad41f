"""Each rank runs an engine of its own. They stay in step by agreeing on all that memory or timing decides."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import xxhash

from kvpass.runtime.cache.index import BlockKey
from kvpass.runtime.cache.lookup import Lookup
from kvpass.runtime.cache.prefix import Tokens
from kvpass.runtime.cache.tiers.tier import Hit, Tier
from kvpass.runtime.draft import Draft, Proposer
from kvpass.runtime.engine import Engine
from kvpass.runtime.parallel.decoder import ShardedDecoder
from kvpass.runtime.parallel.ranks import Ranks
from kvpass.runtime.request import Request


class RankEngine(Engine):
    def __init__(self, decoder: ShardedDecoder, lookup: Lookup) -> None:
        super().__init__(decoder, lookup)
        self._ranks = decoder.ranks
        lookup.tiers = [_AgreedTier(tier, decoder.ranks) for tier in lookup.tiers]
        lookup.state_tiers = [_AgreedTier(tier, decoder.ranks) for tier in lookup.state_tiers]

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if not isinstance(request.proposer, _LeadersDrafts):
                request.proposer = _LeadersDrafts(None if self._ranks.rank else request.proposer, self._ranks)
        super().add(requests)

    @contextmanager
    def serving(self, requests: Sequence[Request]) -> Iterator[None]:
        prompts = [(r.tokens, r.max_step_tokens, bool(r.overlay.patches) and r.salt) for r in requests]
        with self._ranks.together("serving prompts", prompts), super().serving(requests):
            with self.exclusive() as cache:
                limit = self._ranks.least("setting its cache's limit", cache.budget.own_limit())
                cache.budget.agreed_limit = max(1, limit)
                kept = ((e.tokens, [bool(g.kept_by(e)[1]) for g in cache.groups]) for e in cache.index)
                contents = sum(xxhash.xxh3_64_intdigest(tokens + bytes(has)) for tokens, has in kept)
                if not self._ranks.agree("comparing caches", (contents, cache.pins.nbytes)):
                    self.scheduler.reset(keep=False)
            yield


class _AgreedTier(Tier):
    """What a tier has depends on timing, so a block counts only if all ranks find theirs."""

    def __init__(self, tier: Tier, ranks: Ranks) -> None:
        self._tier, self._ranks = tier, ranks

    def fetch(self, key: BlockKey) -> Hit | None:
        hit = self._tier.fetch(key)
        return hit if self._ranks.agree("reading a block", hit is None) else None

    def nearest(self, key: BlockKey, more_than: int) -> Tokens | None:
        tokens = self._tier.nearest(key, more_than)
        return tokens if self._ranks.agree("finding a block", tokens) else None


@dataclass(frozen=True)  # so that those of one call are equal
class _LeadersDrafts:
    """How large a draft pays is a matter of timing, so the first rank drafts for all."""

    _own: Proposer | None
    _ranks: Ranks
    reads_hidden = False

    def propose(self, requests: Sequence[Request]) -> Sequence[Draft]:
        own = self._own.propose(requests) if self._own else []
        flat = [number for draft in own for number in (len(draft.tokens), *draft.tokens, *draft.parents)]
        numbers = iter(self._ranks.leaders("drafting", flat))
        return own or [Draft(list(islice(numbers, nodes)), list(islice(numbers, nodes))) for nodes in numbers]

    def observe(self, requests: Sequence[Request], was_alone: bool) -> None:
        if self._own:
            self._own.observe(requests, was_alone)

    def leave_lockstep(self) -> None:
        if self._own:
            self._own.leave_lockstep()

    def finish(self, requests: Sequence[Request]) -> None:
        if self._own:
            self._own.finish(requests)
