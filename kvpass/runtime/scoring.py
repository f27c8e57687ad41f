"""The logits after every token of whole texts. What texts begin with alike is computed once.

KV alone would not spare that, so each position's hidden state is kept too. So are the latest texts' logits,
since the head is up to a quarter of a small model's work.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvpass.kernels.step import BLOCK_SIZE, blocks_for
from kvpass.runtime.cache.prefix import Prefix, Tokens, block_tokens, common_tokens, count_tokens
from kvpass.runtime.cache.prefix_cache import PrefixCache
from kvpass.runtime.cache.results import Results
from kvpass.runtime.engine import Engine
from kvpass.runtime.longrope import request_for
from kvpass.runtime.request import Request

_SHARE_OF_LIMIT = 0.125  # for each of the two
_MAX_LOGITS_BYTES = 512 << 20


class Scored(NamedTuple):
    request: Request
    out: Tensor  # gets a row for each of the text's last tokens: its logits, or its hidden state

    @property
    def first(self) -> int:
        return len(self.request.tokens) - len(self.out)

    def rows(self, start: int, end: int) -> Tensor:
        return self.out[start - self.first : end - self.first]


def score(engine: Engine, tokens: list[int]) -> Tensor:
    """In fp32, with the bits that decoding would give one by one. Nothing is cached."""
    request = request_for(engine.decoder.plan, tokens, shared_tokens=0)
    out = torch.empty(len(tokens), engine.decoder.logits_width, device=engine.decoder.kv.device)
    with engine.serving([request]):
        score_all(engine, [Scored(request, out)])
    return out


def score_all(engine: Engine, texts: Sequence[Scored], wants_hidden: bool = False) -> None:
    """Fills each one's `out`. The caller removes the requests."""
    texts = sorted(texts, key=lambda text: (repr(text.request.salt), text.request.tokens))
    copied = [text.first for text in texts]  # up to here from the text before it
    hidden: list[list[Tensor]] = [[] for _ in texts]
    for index, text in enumerate(texts):
        request, known = text.request, text.first
        if request.shared_tokens and engine.lookup.cache.fingerprint is not None:
            if index and texts[index - 1].first <= known:
                copied[index] = max(known, _common(texts[index - 1].request, request))
            with engine.exclusive() as cache:
                known = _Kept(cache, text, wants_hidden).fill(engine, copied[index])
        request.logits_from = min(known, len(request.tokens) - 1)
        request.on_logits = functools.partial(_take, text, wants_hidden, hidden[index])
    starts = [text.request.logits_from for text in texts]
    try:
        engine.run([text.request for text in texts])
    finally:
        for text in texts:
            text.request.on_logits = None  # a cycle, which would keep `out` until a garbage collection
    for index, text in enumerate(texts):
        if copied[index] > text.first:
            text.rows(text.first, copied[index]).copy_(texts[index - 1].rows(text.first, copied[index]))
        if text.request.shared_tokens:
            with engine.exclusive() as cache:
                _Kept(cache, text, wants_hidden).add(starts[index], hidden[index])


def _take(
    text: Scored, wants_hidden: bool, kept: list[Tensor], position: int, logits: Tensor, hidden: Tensor | None
) -> None:
    text.rows(position, position + len(logits)).copy_(
        hidden if wants_hidden and hidden is not None else logits
    )
    if hidden is not None and text.request.shared_tokens:
        kept.append(hidden)


def _common(first: Request, second: Request) -> int:
    if first.salt != second.salt:
        return 0
    pairs = enumerate(zip(first.tokens, second.tokens, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first.tokens), len(second.tokens)))


class _Kept:
    """One text's view of what is kept. A block's rows are named by the text up to the last of them."""

    def __init__(self, cache: PrefixCache, text: Scored, wants_hidden: bool) -> None:
        self._text, self._wants_hidden = text, wants_hidden
        self._hidden, self._logits = (
            Results.of(cache, kind, _SHARE_OF_LIMIT) for kind in ("hidden", "logits")
        )
        self._dtype = str(text.out.dtype).encode()

    def fill(self, engine: Engine, start: int) -> int:
        """Its `out` from `start` on, as far as that is known. Returns where it has stopped."""
        for begin, parent, tokens in self._blocks(start):
            name, count = self._nearest(parent, tokens)
            if count <= start - begin:
                break
            wanted = slice(start - begin, count)
            if not self._wants_hidden and (rows := self._logits.get(name + self._dtype)) is not None:
                rows = rows[wanted]
            elif (rows := self._hidden.get(name)) is not None:
                rows = rows[wanted] if self._wants_hidden else engine.decoder.head(rows[wanted])
            else:
                break
            self._text.rows(start, start := begin + count).copy_(rows)
            if count < BLOCK_SIZE:
                break
        return start

    def add(self, start: int, hidden: list[Tensor]) -> None:
        """The blocks of which it has all rows. `hidden` has those that were computed, from `start` on."""
        text, states = self._text, torch.cat(hidden) if hidden else None
        keeps_logits = not self._wants_hidden and text.out.nbytes <= _MAX_LOGITS_BYTES
        for begin, parent, tokens in self._blocks(blocks_for(text.first) * BLOCK_SIZE):
            name, end = parent.then(tokens).digest, begin + count_tokens(tokens)
            earlier, count = self._nearest(parent, tokens)
            if keeps_logits and self._logits.get(name + self._dtype) is None:
                self._logits.put(name + self._dtype, text.rows(begin, end).clone(), _MAX_LOGITS_BYTES)
            if states is not None and end > start and self._hidden.get(name) is None:
                parts = [states[max(0, begin - start) : end - start]]
                if start > begin:
                    if count < start - begin or (before := self._hidden.get(earlier)) is None:
                        continue
                    parts.insert(0, before[: start - begin])
                self._hidden.put(name, torch.cat(parts))
            self._hidden.put(parent.address, torch.frombuffer(bytearray(tokens), dtype=torch.uint8))

    def _nearest(self, parent: Prefix, tokens: Tokens) -> tuple[bytes, int]:
        """The name of this very block, or else of the latest after its parent, and the tokens that agree."""
        name, latest = parent.then(tokens).digest, self._hidden.get(parent.address)
        is_kept = self._hidden.get(name) is not None or self._logits.get(name + self._dtype) is not None
        theirs = tokens if is_kept or latest is None else latest.numpy().tobytes()
        return parent.then(theirs).digest, common_tokens(theirs, tokens)

    def _blocks(self, start: int) -> Iterator[tuple[int, Prefix, Tokens]]:
        """From the one with this position on: where each begins, its parent and its tokens."""
        request = self._text.request
        parent = Prefix.empty(b"", request.salt)
        for index in range(blocks_for(len(request.tokens))):
            tokens = block_tokens(request.tokens, index)
            if index >= start // BLOCK_SIZE:
                yield index * BLOCK_SIZE, parent, tokens
            parent = parent.then(tokens)
