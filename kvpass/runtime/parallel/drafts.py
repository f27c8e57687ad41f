"""How large a draft pays is a matter of timing, so the first rank drafts for all."""

from collections.abc import Mapping, Sequence
from itertools import islice

from kvpass.runtime.draft import Draft
from kvpass.runtime.parallel.ranks import Ranks
from kvpass.runtime.request import Request


def leaders_drafts(
    ranks: Ranks, requests: Sequence[Request], own: Mapping[Request, Draft]
) -> Mapping[Request, Draft]:
    flat = []
    for draft in (own.get(request, Draft([], [])) for request in requests):
        flat += [len(draft.tokens), *draft.tokens, *draft.parents]
    numbers = iter(ranks.leaders("drafting", flat))
    if not ranks.rank:
        return own
    return {
        request: Draft(list(islice(numbers, nodes)), list(islice(numbers, nodes)))
        for request in requests
        if (nodes := next(numbers))
    }
