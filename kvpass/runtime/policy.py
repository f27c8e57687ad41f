"""How a step's tokens are shared out among the requests that have KV and pending tokens."""

from collections.abc import Collection, Iterator

from kvpass.runtime.request import Request

# Enough to keep prefill bound by arithmetic, and few enough that Ctrl-C and other requests wait little.
STEP_TOKENS = 512


class Policy:
    """First come, first served, but a long prompt does not stall those that decode."""

    # Whether to look up all that wait. Else each is looked up late, to find what those before it computed.
    admits_eagerly = False

    def shares(self, requests: Collection[Request], room: int) -> Iterator[tuple[Request, int]]:
        for request in sorted(requests, key=lambda r: r.pending > 1) if len(requests) > 1 else requests:
            if not room:
                return
            yield request, (count := min(request.pending, request.max_step_tokens or room, room))
            room -= count


FIRST_COME = Policy()
