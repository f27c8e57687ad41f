"""Tells the user of a call that does not fit how much it needs."""

from collections.abc import Sequence

from kvpass.runtime.cache.budget import Shortage
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.request import Request
from kvpass.system.sizes import format_size


def explain_shortage(cache: PrefixCache, requests: Sequence[Request], shortage: Shortage) -> str:
    budget = cache.budget
    held = budget.pool.bytes_of({block for r in requests for block in (*r.blocks, *r.open_blocks)})
    own = max(cache.least_bytes(requests), held + shortage.missing_bytes)
    tokens = sum(len(request.tokens) for request in requests)
    need = f"This call's {tokens} tokens need {format_size(own)} of KV cache"
    remedies = ["Raise cache_memory"]
    if others := budget.held_bytes - held:
        holders = "pins and other calls" if cache.pinned_bytes else "other calls"
        need += f", beside {format_size(others)} that {holders} hold"
        remedies += ["unpin prompts"] if cache.pinned_bytes else []
    remedies += [] if cache.is_sealed(1) else ['pass kv="int8"']
    origin = " (by default, half of the free memory)" if budget.follows_free_memory else ""
    limit = f"cache_memory is {format_size(budget.limit_bytes)}{origin}"
    if (most := cache.least_bytes(requests, at_longest=True)) > own:
        limit += f". By max_new_tokens they would need {format_size(most)}"
    return f"{need}, but {limit}. {', '.join(remedies)}, or use fewer or shorter prompts."
