"""What `reuse="chunks"` and `cache_codec` cost on a text, against the same engine's cold run."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from kvpass.kernels.step import BLOCK_SIZE
from kvpass.quality.metrics import Metrics
from kvpass.runtime.cache.compact.codec import Codec
from kvpass.runtime.cache.compact.tier import CompactTier
from kvpass.runtime.chunks.lookup import MIN_BORROWED, ChunkLookup
from kvpass.runtime.engine import Engine
from kvpass.runtime.longrope import request_for
from kvpass.runtime.request import Request
from kvpass.runtime.texts import warm

CHUNKS, CODEC = 'reuse="chunks"', 'cache_codec="compact"'
# A prompt is taken for documents of about this size, and then a question.
_DOCUMENT_TOKENS, _MAX_DOCUMENTS, _QUESTION_TOKENS = 400, 6, 32
MIN_PROMPT_TOKENS = MIN_BORROWED + 2 * _QUESTION_TOKENS


@dataclass(frozen=True)
class Approximation:
    """One option's cost, over all prompts that were long enough to try it on."""

    option: str
    prompts: int = 0
    same_replies: int = 0  # in which every token is also the cold run's first choice
    approximate_tokens: int = 0
    recomputed_tokens: int = 0
    divergence: float | None = None  # the mean KL divergence over the replies
    top1_agreement: float | None = None
    speedup: float | None = None  # of the first token

    def __str__(self) -> str:
        if not self.prompts:
            return f"{self.option}: not measured, as no prompt has {MIN_PROMPT_TOKENS} tokens"
        tokens = f"{self.approximate_tokens} tokens approximate"
        tokens += f", {self.recomputed_tokens} of them recomputed" * bool(self.recomputed_tokens)
        return (
            f"{self.option}: KL divergence {self.divergence:.2g} from a cold run, top-1 agreement "
            f"{self.top1_agreement:.1%}, {self.same_replies} of {self.prompts} replies the same; "
            f"{tokens}; first token {self.speedup:.1f}x as fast"
        )


@dataclass(frozen=True)
class _Run:
    logits: Tensor  # [reply tokens, vocabulary]
    seconds: float  # to the first
    approximate_tokens: int = 0
    recomputed_tokens: int = 0


def approximations(engine: Engine, texts: Sequence[tuple[list[int], list[int]]]) -> list[Approximation]:
    """Of each such option that is in effect. `texts` are prompts, each with the tokens that follow it."""
    ways: dict[str, Callable[[list[int], list[int], str], _Run]] = {}
    if isinstance(engine.lookup, ChunkLookup):
        ways[CHUNKS] = lambda prompt, reply, _: _from_chunks(engine, prompt, reply)
    if codec := next((tier.codec for tier in engine.lookup.tiers if isinstance(tier, CompactTier)), None):
        ways[CODEC] = lambda prompt, reply, salt: _from_compact(engine, codec, prompt, reply, salt)
    runs: dict[str, list[tuple[_Run, _Run]]] = {option: [] for option in ways}
    for prompt, reply in texts if ways else ():
        if len(prompt) >= MIN_PROMPT_TOKENS and reply:
            cold = _continued(engine, _request(engine, prompt, salt := _new_salt()), reply)
            for option, way in ways.items():
                runs[option].append((way(prompt, reply, salt), cold))
    return [_summed(option, pairs) for option, pairs in runs.items()]


def _summed(option: str, pairs: list[tuple[_Run, _Run]]) -> Approximation:
    if not pairs:
        return Approximation(option)
    nothing = torch.zeros(0, dtype=torch.long, device=pairs[0][0].logits.device)
    metrics = [Metrics.of(ours.logits, cold.logits, nothing) for ours, cold in pairs]
    summary = sum(metrics, Metrics()).summary()
    return Approximation(
        option,
        len(pairs),
        sum(own.agreements == own.tokens for own in metrics),
        sum(ours.approximate_tokens for ours, _ in pairs),
        sum(ours.recomputed_tokens for ours, _ in pairs),
        summary["divergence"],
        summary["top1_agreement"],
        sum(cold.seconds for _, cold in pairs) / sum(ours.seconds for ours, _ in pairs),
    )


def _from_chunks(engine: Engine, prompt: list[int], reply: list[int]) -> _Run:
    """With the prompt's documents warmed one by one."""
    salt, length = _new_salt(), len(prompt) - _QUESTION_TOKENS
    count = min(max(3, length // _DOCUMENT_TOKENS), _MAX_DOCUMENTS)
    # Without the first token, or the first document would be an exact prefix.
    for start, end in pairwise(max(1, length * index // count) for index in range(count + 1)):
        warm(engine, prompt[start:end], salt, pin=False)
    return _continued(engine, _request(engine, prompt, salt, allows_chunks=True), reply)


def _from_compact(engine: Engine, codec: Codec, prompt: list[int], reply: list[int], salt: str) -> _Run:
    """With the full blocks that the cold run has left under this salt encoded, and then restored."""
    with engine.serving([source := _request(engine, prompt, salt)]):
        engine.run([source])
        with engine.exclusive() as cache:
            entries = cache.release(source)[: (len(prompt) - 1) // BLOCK_SIZE]
            payloads = [(entry.place and entry.is_whole and codec.encode(entry)) or b"" for entry in entries]
    request = _request(engine, prompt, salt, shared_tokens=0)

    def restore() -> int:
        with engine.exclusive() as cache:
            cache.attach(request)
            place = entries[0].place if entries else None
            for index, packed in enumerate(codec.decode(payloads, place) if place else ()):
                cache.allocate(request, end := (index + 1) * BLOCK_SIZE)
                sealed = cache.is_sealed(index)
                cache.storage.unpack(cache.blocks_of(request, index, sealed), sealed, BLOCK_SIZE, packed)
                cache.advance(request, end)
        return request.computed

    return _continued(engine, request, reply, restore)


def _continued(engine: Engine, request: Request, reply: list[int], restore: Callable[[], int] = int) -> _Run:
    """The logits that choose each of the reply's tokens."""
    logits: list[Tensor] = []
    request.logits_from = len(request.tokens) - 1
    request.on_logits = lambda _, part, __: logits.append(part[:, : engine.decoder.vocabulary].clone())
    with engine.serving([request]):
        started, restored = time.perf_counter(), restore()
        engine.run([request])
        logits[0][0, 0].item()  # waits for a GPU
        seconds, reuse = time.perf_counter() - started, request.reuse
        if reply[:-1]:
            request.tokens += reply[:-1]
            engine.run([request])
    counts = (reuse.approximate_tokens, reuse.recomputed_tokens) if reuse else (restored, 0)
    return _Run(torch.cat(logits), seconds, *counts)


def _request(engine: Engine, prompt: list[int], salt: str, **fields: object) -> Request:
    return request_for(engine.decoder.plan, prompt.copy(), salt=salt, **fields)  # type: ignore[arg-type]


def _new_salt() -> str:
    """So that nothing is found of the user's own texts, or of an earlier trial."""
    return f"trial {secrets.token_hex()}"
