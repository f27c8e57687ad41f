"""Decides which tokens go into the next step. Plain integers throughout."""

from dataclasses import dataclass

from kvpass.kernels.step import Step
from kvpass.runtime.request import Request

# Enough to keep prefill bound by arithmetic, and few enough that Ctrl-C and other requests wait little.
STEP_TOKENS = 512


@dataclass(frozen=True)
class Batch:
    step: Step
    ends: list[tuple[Request, int]]  # each request, and how many of its tokens are computed afterwards
    finishing: list[Request]  # one for each wanted row


class Scheduler:
    def __init__(self) -> None:
        self._requests: dict[Request, None] = {}

    def admit(self, request: Request) -> None:
        """The request must have blocks for all its tokens."""
        self._requests[request] = None

    def remove(self, request: Request) -> None:
        self._requests.pop(request, None)

    def next_batch(self) -> Batch:
        """Changes nothing, so an interrupted step is simply scheduled again."""
        batch = Batch(step := Step([], [], [], [], []), [], [])
        # Decoding requests first: a long prompt must not stall them.
        for request in sorted(self._requests, key=lambda request: request.pending > 1):
            count = min(request.pending, request.chunk or STEP_TOKENS, STEP_TOKENS - len(step.token_ids))
            if count == 0:
                continue
            end = request.computed + count
            step.token_ids.extend(request.tokens[request.computed : end])
            step.positions.extend(range(request.computed, end))
            step.lengths.append(count)
            step.blocks.append(request.blocks)
            batch.ends.append((request, end))
            if end == len(request.tokens):
                step.wanted.append(len(step.token_ids) - 1)
                batch.finishing.append(request)
        return batch
