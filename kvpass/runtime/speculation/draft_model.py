import math
import time
from collections.abc import Iterable, Sequence

import torch

from kvpass.errors import KVPassError
from kvpass.kernels.sampling import TopTokens, top_tokens
from kvpass.runtime.engine import Engine
from kvpass.runtime.longrope import request_for
from kvpass.runtime.request import Request
from kvpass.runtime.speculation.drafter import Candidate, ExpensiveDrafter, Outcome, Path, Source
from kvpass.system.prefixes import common_length

_FIRST, _OTHER = Source("the draft model's choice", 3.5), Source("the draft model's runner-up", 1.8)
_OFFERED = 3


class DraftModel(ExpensiveDrafter):
    """A smaller model on an engine of its own. It follows one path for each request."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        engine.patience_seconds = 0  # its callers take turns already, under the lock of the target's engine
        self._twins: dict[Request, Request] = {}
        self._agreed: dict[Request, int] = {}  # how many of a twin's tokens are known to be its request's
        self._given_up: set[Request] = set()  # it has run out of positions or memory for these
        self._seconds = 0.0  # of a run, lately
        self._expected: dict[Request, tuple[Path, TopTokens]] = {}  # after the latest path in this step

    def before_step(self, last: Outcome | None) -> None:
        self._expected = {}

    def seconds_for(self, requests: Sequence[Request], paths: Sequence[Path]) -> float:
        follows = (
            path[:-1] == self._expected.get(r, ((),))[0] for r, path in zip(requests, paths, strict=True)
        )
        return self._seconds if all(follows) else math.inf

    def finish(self, requests: Sequence[Request]) -> None:
        self._expected = {}
        known = [request for request in requests if request in self._twins]
        try:
            with self._engine.serving([self._twins[request] for request in known]):
                for request in known:
                    self._follow(request, ())  # so that no wrong guess stays in its cache
        finally:
            for request in known:
                del self._twins[request]
                self._agreed.pop(request, None)
                self._given_up.discard(request)

    def candidates(self, requests: Sequence[Request], paths: Sequence[Path]) -> list[list[Candidate]]:
        latest = (self._expected.get(request, ((), TopTokens())) for request in requests)
        return [_as_candidates(top) * (own == path) for (own, top), path in zip(latest, paths, strict=True)]

    def run(self, requests: Sequence[Request], paths: Sequence[Path]) -> None:
        started = time.perf_counter()
        asked = {r: path for r, path in zip(requests, paths, strict=True) if r not in self._given_up}
        twins = [self._follow(request, path) for request, path in asked.items()]
        expected = {}
        try:
            if twins:
                self._engine.run(twins)
                logits = torch.cat([twin.logits for twin in twins])  # type: ignore[misc]
                expected = dict(zip(asked, top_tokens(logits, _OFFERED), strict=True))
        except KVPassError:
            self._engine.remove(twins)
            self._given_up.update(asked)
        self._expected |= {r: (path, expected.get(r, {})) for r, path in zip(requests, paths, strict=True)}
        # Catching up with a long prompt happens once.
        seconds, usual = time.perf_counter() - started, self._seconds
        self._seconds += 0.2 * (min(seconds, 2 * usual) - usual) if usual else seconds / 50

    def _follow(self, request: Request, path: Path) -> Request:
        """Gives the twin the request's text and the path. It keeps the KV of what they had in common."""
        twin = self._twin_of(request)
        agreed = self._agreed.get(request, 0)
        rest = self._in_vocabulary((*request.tokens[agreed:], *path))
        common = common_length(twin.tokens[agreed:], rest)
        # The last token is computed again, for its logits.
        self._rewind(twin, min(agreed + common, agreed + len(rest) - 1))
        twin.rewinds_to = len(request.tokens) - 1
        twin.tokens[agreed:], self._agreed[request] = rest, len(request.tokens)
        return twin

    def _in_vocabulary(self, tokens: Iterable[int]) -> list[int]:
        """Its table may lack the target's last few ids. Any token will do in their place."""
        return [token if 0 <= token < self._engine.decoder.vocabulary else 0 for token in tokens]

    def _twin_of(self, request: Request) -> Request:
        if request not in self._twins:
            plan = self._engine.decoder.plan
            self._twins[request] = request_for(plan, [], salt=request.salt, client=request.client)
        return self._twins[request]

    def _rewind(self, twin: Request, length: int) -> None:
        if length < twin.computed:
            with self._engine.exclusive() as cache:
                cache.rewind(twin, length)


def _as_candidates(expected: TopTokens) -> list[Candidate]:
    """Its probabilities as odds. Even a draft model that is sure is wrong now and then."""
    doubt = 1.05 - max(expected.values(), default=0)
    return [
        Candidate(token, _OTHER if rank else _FIRST, p / doubt)
        for rank, (token, p) in enumerate(expected.items())
    ]
