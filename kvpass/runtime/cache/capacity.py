"""What fits in `cache_memory`, and what to tell the user of a call that does not."""

from bisect import bisect_right
from collections.abc import Sequence

from kvpass.errors import OutOfRoom
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache.prefix import Prefix, block_tokens
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.request import Request
from kvpass.system.sizes import format_size


def bytes_needed(cache: PrefixCache, requests: Sequence[Request], at_longest: bool = False) -> int:
    """By these requests at once, if they share all that they can."""
    total, seen = 0, set()
    for request in requests:
        known, prefix = len(request.tokens), Prefix.empty(b"", request.salt)
        length = max(known, request.max_length * at_longest)
        total += sum(group.footprint(request, length) for group in cache.groups)
        shared = 0 if cache.fingerprint is None else min(known - 1, request.shared_tokens)
        for index in range(shared // BLOCK_SIZE):
            prefix = request.overlay.before_block(index, prefix).then(block_tokens(request.tokens, index))
            for group, sizes in zip(cache.paged, cache.storage.block_bytes, strict=False):
                if index >= group.first_block(request, length - 1):
                    total -= sizes[cache.is_sealed(index)] * ((group, prefix) in seen)
                    seen.add((group, prefix))
    return total


def fits_alone(cache: PrefixCache, request: Request, length: int) -> bool:
    return sum(group.footprint(request, length) for group in cache.groups) <= cache.budget.limit()


def longest_text(cache: PrefixCache, most: int) -> int:
    """Of a request that has the cache to itself, up to `most` tokens."""
    return bisect_right(
        range(1, most + 1), False, key=lambda length: not fits_alone(cache, Request([]), length)
    )


def out_of_room(
    cache: PrefixCache, requests: Sequence[Request], remedy: str = "use shorter prompts"
) -> OutOfRoom:
    budget, own = cache.budget, bytes_needed(cache, requests)
    tokens = sum(len(request.tokens) for request in requests)
    subject = "This text" if len(requests) == 1 else "This batch"
    need, remedies = (
        f"{subject}'s {tokens} tokens need {format_size(own)} of KV cache",
        ["Raise cache_memory"],
    )
    if state := cache.storage.state_bytes:
        need += f", with {format_size(state)} of recurrent state for each row"
    if pinned := cache.pins.nbytes:
        need += f", beside {format_size(pinned)} that pins hold"
        remedies += ["unpin prompts"]
    remedies += [] if cache.storage.is_quantised or not cache.paged else ['pass kv="int8"']
    origin = "" if budget.fixed_limit else " (by default, half of the free memory)"
    limit = f"cache_memory is {format_size(budget.limit())}{origin}"
    if (most := bytes_needed(cache, requests, at_longest=True)) > own:
        limit += f". By max_new_tokens they would need {format_size(most)}"
    return OutOfRoom(f"{need}, but {limit}. {', '.join(remedies)}, or {remedy}.")
