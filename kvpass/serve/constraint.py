"""One choice's way through its grammar. A mask can take seconds, so each request has a thread for them."""

import re
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np
from llguidance import LLMatcher

from kvpass.serve.refusal import Refusal

MASK_SECONDS = 0.5  # of CPU time
_PATIENCE = 0.01  # seconds that a step waits for a mask


class Constraint:
    """It may follow any of the matchers. In one grammar their beginnings could clash."""

    def __init__(
        self,
        matchers: list[LLMatcher],
        param: str,
        spellings: Mapping[int, list[int]],  # a token that no grammar's text matches may stand for these
        parent: "Constraint | None" = None,
    ) -> None:
        """Refuses a bad schema, before any reply has begun."""
        self._matchers, self._param, self._spellings = matchers, param, spellings
        self._thread: ThreadPoolExecutor = (
            parent._thread if parent else ThreadPoolExecutor(1, "kvpass-grammar")
        )
        self._mask: Future[np.ndarray] = parent._mask if parent else self._thread.submit(self._compute_mask)
        self._mask.result()
        self._due = 0.0
        self.is_complete = all(matcher.is_stopped() for matcher in matchers)

    def fork(self) -> "Constraint":
        return Constraint(
            [matcher.deep_copy() for matcher in self._matchers], self._param, self._spellings, self
        )

    def is_ready(self) -> bool:
        """Whether `forbidden` would return at once."""
        return self._mask.done() or bool(wait([self._mask], max(0, self._due - time.monotonic())).done)

    def forbidden(self, vocabulary: int) -> np.ndarray:
        return self._mask.result()[:vocabulary]

    def is_forced(self) -> bool:
        """Whether only one token may come next."""
        return np.count_nonzero(forbidden := self._mask.result()) == len(forbidden) - 1

    def take(self, token: int) -> None:
        is_spelt = token in self._spellings and not any(
            own.validate_tokens([token]) for own in self._matchers
        )
        tokens = self._spellings[token] if is_spelt else [token]
        self._matchers = [own for own in self._matchers if own.consume_tokens(tokens)] or self._matchers
        self._check()
        self.is_complete = all(matcher.is_stopped() for matcher in self._matchers)
        self._mask, self._due = self._thread.submit(self._compute_mask), time.monotonic() + _PATIENCE

    def close(self) -> None:
        self._mask.cancel()

    def _compute_mask(self) -> np.ndarray:
        start = time.thread_time()
        allowed = [np.frombuffer(matcher.compute_logit_bias(), np.uint8) for matcher in self._matchers]
        self._check()
        if time.thread_time() - start > MASK_SECONDS:
            raise bad_schema(f"a token takes longer than the limit of {MASK_SECONDS} s", self._param)
        forbidden = np.maximum.reduce(allowed) == 0
        for token, tokens in self._spellings.items():
            if forbidden[token] and not forbidden[tokens[0]]:
                forbidden[token] = not any(
                    own.validate_tokens(tokens) == len(tokens) for own in self._matchers
                )
        return forbidden

    def _check(self) -> None:
        for matcher in filter(LLMatcher.is_error, self._matchers):
            cause = re.sub(
                r"^at \S+ ", "", re.sub(r"error:\n\s*", "error: ", matcher.get_error()).partition("\n")[0]
            )[:300].rstrip(".")
            raise bad_schema(cause, self._param)


def bad_schema(cause: str, param: str) -> Refusal:
    return Refusal(f"The schema cannot be followed: {cause}. Simplify it.", param, "invalid_schema")
