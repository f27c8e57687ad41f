"""Decides which tokens go into the next step. Plain integers throughout."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvpass.kernels.step import BLOCK_SIZE, Step, blocks_for
from kvpass.runtime.cache.prefix import Salt
from kvpass.runtime.draft import Draft
from kvpass.runtime.request import Request

# Enough to keep prefill bound by arithmetic, and few enough that Ctrl-C and other requests wait little.
STEP_TOKENS = 512
# Waiting for another request's KV can add a step, which costs about as much as computing this many tokens.
_WORTH_A_WAIT = 8


@dataclass(frozen=True)
class Batch:
    ends: list[tuple[Request, int]]  # each request, and how many of its tokens are computed afterwards
    drafts: dict[Request, Draft]  # of some that reach their last token

    @property
    def finishing(self) -> dict[Request, int]:
        """Those that reach their last token, in the order of the wanted rows, and how many each has."""
        return {request: self._nodes(request) for request, end in self.ends if end == len(request.tokens)}

    def step(self) -> Step:
        """The requests must have blocks up to their ends, and for their drafts."""
        step = Step([], [], [], [], [], is_long=any(request.is_long for request, _ in self.ends))
        for request, end in self.ends:
            first, nodes = len(step.token_ids), self._nodes(request)
            step.token_ids.extend(request.tokens[request.computed : end])
            step.positions.extend(range(request.computed, end))
            if request.embeddings is not None and request.computed < len(request.embeddings):
                step.embeddings.append((first, request.embeddings[request.computed : end]))
            step.parents.extend([-1] * (end - request.computed))
            last = len(step.token_ids) - 1
            if draft := self.drafts.get(request):
                step.token_ids.extend(draft.tokens[1:])
                step.positions.extend(end - 1 + depth for depth in draft.depths[1:])
                step.parents.extend(last + parent for parent in draft.parents[1:])
            step.lengths.append(len(step.token_ids) - first)
            exact, sealed = request.tables(end - 1 + nodes)
            step.blocks.append(exact)
            step.sealed_blocks.append(sealed)
            if end == len(request.tokens):
                step.wanted.extend(range(last, last + nodes))
        return step

    def _nodes(self, request: Request) -> int:
        return len(self.drafts[request].tokens) if request in self.drafts else 1


def lightest(prompts: Sequence[Request]) -> Request:
    """The shortest of the sender who has least to compute. Many short prompts weigh as one long one."""
    load: Counter[Salt] = Counter()
    for request in prompts:
        load[request.scope] += request.pending
    return min(prompts, key=lambda request: (load[request.scope], request.pending))


class Scheduler:
    def __init__(self, step_tokens: int = STEP_TOKENS) -> None:
        self.step_tokens = step_tokens
        self._requests: dict[Request, None] = {}
        self.was_long = False  # the latest step's position table

    def __contains__(self, request: Request) -> bool:
        return request in self._requests

    def admit(self, request: Request) -> None:
        """The request must have blocks for all its tokens."""
        self._requests[request] = None

    def remove(self, request: Request) -> None:
        self._requests.pop(request, None)

    def clear(self) -> None:
        self._requests.clear()

    @property
    def pending(self) -> int:
        return sum(request.pending for request in self._requests)

    def will_compute_more_of(self, request: Request, cached: int) -> bool:
        """Whether the request had better wait, as others are about to compute what it needs next."""
        soon, block_end = cached + _WORTH_A_WAIT, blocks_for(cached + 1) * BLOCK_SIZE
        return soon < len(request.tokens) and any(
            other.salt == request.salt
            and other.computed < (end := soon if other.client == request.client else block_end)
            and end < len(request.tokens)
            and other.tokens[cached:end] == request.tokens[cached:end]
            and other.tokens[:cached] == request.tokens[:cached]
            for other in self._requests
        )

    def next_batch(
        self,
        spare_blocks: int = 0,
        drafts: Mapping[Request, Draft] | None = None,
        open_room: int | None = None,
    ) -> Batch:
        """Changes nothing, so an interrupted step is simply scheduled again.

        With quantised KV, each further block that a request enters takes one of the spare ones.
        `open_room` is the step's size where the requests are different users', who each wait for their own.
        """
        ends: list[tuple[Request, int]] = []
        room = min(self.step_tokens, open_room or self.step_tokens)
        # A step has one position table, so the two take turns.
        requests = [r for r in self._requests if r.is_long != self.was_long] or list(self._requests)
        # Decoding requests first: a long prompt must not stall them, nor the lightest prompt.
        prompts = [request for request in requests if request.pending > 1] if open_room else []
        short = lightest(prompts) if prompts else None
        for request in sorted(requests, key=lambda request: (request.pending > 1, request is not short)):
            spared = min(prompts[0].pending, room // 2) if request is short and short is not prompts[0] else 0
            end = request.computed + min(request.pending, request.chunk or room, room - spared)
            if request.switch and not request.is_long:
                end = min(end, request.switch.position)
            if request.open_blocks:
                opened = request.first_open + len(request.open_blocks)
                end = min(end, (opened + spare_blocks) * BLOCK_SIZE)
                spare_blocks -= max(0, blocks_for(end) - opened)
            if end > request.computed:
                ends.append((request, end))
                room -= end - request.computed
        drafts = drafts or {}
        return Batch(ends, {r: drafts[r] for r, end in ends if r in drafts and end == len(r.tokens)})
