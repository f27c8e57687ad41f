"""Puts a CausalAttention in the place of hand-written attention."""

import math

import torch
from torch import Tensor

from kvpass.compiler.capture.by_hand.matching import Attention, find_attention
from kvpass.compiler.capture.by_hand.scores import Pattern
from kvpass.compiler.capture.tape import Shaped, Tape, Value
from kvpass.kernels.ops import changed
from kvpass.passes.captured_ops import CausalAttention
from kvpass.passes.graph import aten
from kvpass.upstream.torch_private import TO_COPY


def rewrite_attention(tape: Tape, patterns: list[Pattern], longest: int) -> Tape:
    """In place."""
    for index, (attention, pattern) in enumerate(zip(find_attention(tape), patterns, strict=True)):
        with tape.replacing(attention.result):
            _add_attention(tape, attention, pattern, index, longest)
    return tape


def _add_attention(tape: Tape, attention: Attention, pattern: Pattern, index: int, longest: int) -> None:
    (q, k, v), result = attention.operands, attention.result.like
    heads, tokens, value_size = result.shape
    group = math.gcd(_group_size(k), _group_size(v))

    def by_token(x: Value, order: list[int], step: int) -> Value:
        x = tape.add_view(aten.slice.Tensor, x, 0, 0, heads, step)
        return tape.add_view(
            aten.view.default, tape.add_view(aten.permute.default, x, order), [1, tokens, -1]
        )

    op = CausalAttention(
        q=by_token(q, [1, 0, 2], 1),
        k=by_token(k, [2, 0, 1], group),
        v=by_token(v, [1, 0, 2], group),
        kv_heads=heads // group,
        scale=pattern.scale,
        window=pattern.window,
        softcap=0.0,
        kv_dtype=torch.promote_types(_narrowest_dtype(k), _narrowest_dtype(v)),
        cache_index=index,
        longest=longest,
    )
    if pattern.slopes.any():
        op = changed(op, slopes=tape.add_literal(pattern.slopes))
    flat = tape.add(Shaped(torch.Size([1, tokens, heads * value_size]), result.dtype), type(op), **vars(op))
    by_head = tape.add_view(aten.view.default, flat, [tokens, heads, value_size])
    tape.add_view(aten.permute.default, by_head, [1, 0, 2])


def _moves_to(last: Value) -> list[Value]:
    """The views, copies and casts that end in `last`, after the value that they start from."""
    moves = [last]
    while getattr(moves[0].target, "is_view", False) or moves[0].target in (aten.clone.default, TO_COPY):
        moves.insert(0, moves[0].args[0])
    return moves


def _group_size(x: Value) -> int:
    """How many neighbouring heads are copies of one."""
    source, *moves = _moves_to(x)
    addresses: Tensor = torch.arange(source.like.shape.numel()).view(source.like.shape)
    for move in moves:
        if move.target is not TO_COPY:
            addresses = move.target(addresses.contiguous(), *move.args[1:], **move.kwargs)
    _, counts = addresses.flatten(1).unique_consecutive(dim=0, return_counts=True)
    return math.gcd(*counts.tolist())


def _narrowest_dtype(x: Value) -> torch.dtype:
    """A model may widen what it reads from its cache."""
    return min((move.like.dtype for move in _moves_to(x)), key=lambda dtype: dtype.itemsize)
