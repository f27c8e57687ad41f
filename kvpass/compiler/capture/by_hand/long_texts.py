"""A short recording shows no long window, no end of a table and no bias that stops being linear.

So single steps are recorded far into a text, and the plan serves only as far as they agree with it.
"""

from collections.abc import Iterable
from contextlib import suppress

import torch

from kvpass.compiler.capture.by_hand.matching import find_attention
from kvpass.compiler.capture.by_hand.scores import Pattern, Scores
from kvpass.compiler.capture.evaluation import Evaluator
from kvpass.compiler.capture.spans import SPAN_ERRORS, Span, Trace
from kvpass.compiler.capture.tape import Tape, Value, needed_for
from kvpass.errors import Unsupported
from kvpass.kernels import constants
from kvpass.passes.graph import Depends, aten

LONGEST = 1 << 15
_LONGEST_WITHOUT_CACHE = 1 << 9  # as all its queries are recorded at once
_PADDED, _PADS = 6, 2


def proven_patterns(tape: Tape, span: Span, trace: Trace, limits: Iterable[int]) -> tuple[list[Pattern], int]:
    """Each layer's, and the first of the `limits` up to which they hold."""
    short = _scores_on(tape, span)
    if not _follow(short, first := [scores.pattern() for scores in short]):
        raise Unsupported("its attention is not causal, or has a bias that is not linear in the distance")
    probe = _Probe(tape, trace)
    if not _follow(probe.scores(_PADDED, _PADS), first, _PADS):
        raise Unsupported("its attention does not mask padding")
    for limit in limits:
        with suppress(*SPAN_ERRORS, Unsupported):
            far = probe.scores(limit)
            patterns = [
                own.pattern()._replace(scale=near.scale) for own, near in zip(far, first, strict=True)
            ]
            # A chunk looks like a window to any one query, but not to the first that has to forget a key.
            lengths = {min(limit // 2, 1000) + 3, *(p.window + 1 for p in patterns if p.window)}
            others = (probe.scores(length) for length in lengths if length < limit)
            if (
                _follow(far, patterns)
                and _follow(short, patterns)
                and all(_follow(o, patterns) for o in others)
            ):
                return patterns, limit
    raise Unsupported("its attention changes as the text grows")


class _Probe:
    def __init__(self, tape: Tape, trace: Trace) -> None:
        self._trace, self._outline = trace, _outline(tape)
        self._has_cache = False
        with suppress(*SPAN_ERRORS):  # the mask is then too long for its one key
            step = find_attention(trace(Span(1, past=_PADDED - 1, reads_past=True)))
            self._has_cache = any(attention.product.like.shape[2] > 1 for attention in step)

    def scores(self, length: int, pads: int = 0) -> list[Scores]:
        """Of the last token of a text with so many columns."""
        if not self._has_cache and length > _LONGEST_WITHOUT_CACHE:
            raise Unsupported("it has no cache")
        tokens = 1 if self._has_cache else length
        tape = self._trace(span := Span(tokens, length - tokens, pads, reads_past=True))
        has_all_keys = all(attention.product.like.shape[2] == length for attention in find_attention(tape))
        if not has_all_keys or _outline(tape) != self._outline:
            raise Unsupported("its code computes otherwise when it has a cache")
        return _scores_on(tape, span)


def _scores_on(tape: Tape, span: Span) -> list[Scores]:
    evaluator = Evaluator(tape, span)
    return [Scores(attention, evaluator) for attention in find_attention(tape)]


def _follow(layers: list[Scores], patterns: list[Pattern], pads: int = 0) -> bool:
    return all(scores.follow(pattern, pads) for scores, pattern in zip(layers, patterns, strict=True))


def _outline(tape: Tape) -> list[object]:
    """The weights, ops and factors outside attention. Moves are left out, as a single token needs fewer."""
    layers = find_attention(tape)
    operands = [operand for attention in layers for operand in attention.operands]
    needed = needed_for([tape.result, *operands], given={attention.result for attention in layers})
    return [
        value.role or (value.target, *_factors(value))
        for value in tape.values
        if value in needed
        and not getattr(value.target, "is_view", False)
        and value.target is not aten.clone.default
        and (value.depends != Depends.WEIGHTS or value.role or _factors(value))
    ]


def _factors(value: Value) -> list[float]:
    """Its numbers, but for those that may be sizes or places."""
    if value.target is constants.literal:
        return [] if value.like.shape else value.kwargs["values"]
    acts_on_tokens = value.depends == Depends.TOKENS and torch.Tag.pointwise in getattr(
        value.target, "tags", ()
    )
    return [a for a in value.args if isinstance(a, float | int if acts_on_tokens else float)]
