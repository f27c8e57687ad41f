"""Drafts from a checkpoint's own multi-token prediction (MTP) layer, as DeepSeek-V3 introduced it."""

import functools
import math
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvpass.kernels.step import Patch
from kvpass.runtime.engine import Engine
from kvpass.runtime.overlay import Overlay
from kvpass.runtime.request import Request
from kvpass.runtime.speculation.draft_model import DraftModel
from kvpass.runtime.speculation.drafter import Path

# The layer's inputs, from some tokens and the hidden state that each was chosen from: [tokens, width].
Join = Callable[[list[int], Tensor], Tensor]
_MOST_UNREAD = 16  # tokens, so that a run after a rest is short too


class PredictionLayer(DraftModel):
    """A draft model of that one layer. After a guess it goes on from its own hidden state.

    It sees only the reply's tokens, as a prompt's hidden states are neither computed nor cached.
    """

    reads_hidden = True

    def __init__(self, engine: Engine, join: Join) -> None:
        super().__init__(engine)
        self._join = join
        self._unread: dict[Request, deque[tuple[int, Tensor]]] = {}  # tokens, with those hidden states
        self._own_hidden: dict[Request, Tensor] = {}  # of its latest run

    def read(self, request: Request, start: int) -> None:
        if request.hidden is None or request.pending != 1:
            return
        if (new := min(len(request.hidden), len(request.tokens) - start)) > 0:
            unread = self._unread.setdefault(request, deque(maxlen=_MOST_UNREAD))
            unread += zip(request.tokens[-new:], request.hidden[-new:], strict=True)

    def seconds_for(self, requests: Sequence[Request], paths: Sequence[Path]) -> float:
        pairs = zip(requests, paths, strict=True)
        has_inputs = all(r in self._expected if path else self._unread.get(r) for r, path in pairs)
        return super().seconds_for(requests, paths) if has_inputs else math.inf

    def finish(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._unread.pop(request, None)
            self._own_hidden.pop(request, None)
        super().finish(requests)

    def _follow(self, request: Request, path: Path) -> Request:
        twin, agreed = self._twin_of(request), self._agreed.get(request, 0)
        if path:
            start, inputs = agreed + len(path) - 1, [(path[-1], self._own_hidden[request])]
        else:
            start, inputs = agreed, list(self._unread.pop(request, ()))
            self._agreed[request] = agreed + len(inputs)
        self._rewind(twin, start)
        twin.tokens[start:] = tokens = self._in_vocabulary(token for token, _ in inputs)
        if inputs:
            embeddings = self._engine.decoder.plan.embeddings
            assert embeddings is not None
            rows = self._join(tokens, torch.stack([hidden for _, hidden in inputs]))
            twin.overlay, twin.rewinds_to = Overlay([Patch(embeddings, start, rows)]), self._agreed[request]
            twin.logits_from, twin.on_logits = len(twin.tokens) - 1, functools.partial(self._keep, request)
        return twin

    def _keep(self, request: Request, position: int, logits: Tensor, hidden: Tensor | None) -> None:
        assert hidden is not None
        self._own_hidden[request] = hidden[-1]
