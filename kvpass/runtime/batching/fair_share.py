"""Steps for the requests of different users, who each wait for their own."""

from collections import Counter
from collections.abc import Collection, Iterator

from kvpass.runtime.cache.prefix import Salt
from kvpass.runtime.policy import Policy
from kvpass.runtime.request import Request

# Of prompts, in a CPU's step, which streams and newcomers wait for. With fewer, memory would bound prefill.
PROMPT_TOKENS_AMONG_STREAMS = 128
# Attention makes a token this much further into its text cost about one first token more.
_DEPTH_PER_COST, _MAX_COST = 2048, 4


class FairShare(Policy):
    """Decoding first. Then the lightest prompt, so it waits for no long one, and the oldest prompts."""

    admits_eagerly = True

    def __init__(self, has_short_steps: bool) -> None:
        self._has_short_steps = has_short_steps

    def shares(self, requests: Collection[Request], room: int) -> Iterator[tuple[Request, int]]:
        decoding = [request for request in requests if request.pending == 1][:room]
        yield from ((request, 1) for request in decoding)
        if not (prompts := [request for request in requests if request.pending > 1]):
            return
        room -= len(decoding)
        if self._has_short_steps:  # that take about as long at any depth
            # A prefill's rows may lie anywhere in its prompt.
            depth = max(len(request.tokens) if request.prefill else request.computed for request in prompts)
            room = min(room, PROMPT_TOKENS_AMONG_STREAMS // min(1 + depth // _DEPTH_PER_COST, _MAX_COST))
        if (lightest := _lightest(prompts)) is not prompts[0]:
            prompts.remove(lightest)
            if count := min(lightest.pending, room - min(prompts[0].pending, room // 2)):
                yield lightest, count
                room -= count
        yield from super().shares(prompts, room)


def _lightest(prompts: list[Request]) -> Request:
    """The shortest of the sender who has least to compute. Many short prompts weigh as one long one."""
    load: Counter[Salt] = Counter()
    for request in prompts:
        load[request.scope] += request.pending
    return min(prompts, key=lambda request: (load[request.scope], request.pending))
