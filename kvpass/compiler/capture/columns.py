"""arange(T) + past, table[past : past + T]  ->  functions of each token's column

Some models number tokens by the cache's length, and not by `position_ids`. A recording holds those numbers
as constants, which may look alike for its few tokens and differ thousands of tokens later.
"""

from collections.abc import Iterable
from contextlib import suppress

import torch

from kvpass.compiler.capture.evaluation import Evaluator
from kvpass.compiler.capture.spans import SPAN_ERRORS, Span, Trace
from kvpass.compiler.capture.tape import Tape, Value, needed_for
from kvpass.errors import Unsupported
from kvpass.kernels.input_column import InputColumn
from kvpass.passes.graph import Depends, aten
from kvpass.upstream.torch_private import TO_COPY

FARTHEST = 1 << 20
_RANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step)


def numberings(tape: Tape, tokens: int) -> list[Value]:
    """The constants that count up through as many places as there are tokens."""
    found = [value for value in tape.values if _counts(value, tokens)]
    needed = needed_for([tape.result] if found else [])
    return [value for value in found if value in needed]


def _counts(value: Value, tokens: int) -> bool:
    if value.target in _RANGES:
        return value.like.shape == (tokens,) and value.args[2:] in ((), (1,))
    if value.target is not aten.slice.Tensor or value.depends != Depends.WEIGHTS:
        return False
    whole, dim, *bounds = value.args
    return value.like.shape[dim] == tokens < whole.like.shape[dim] and bounds[2:] in ([], [1])


def number_by_columns(tape: Tape, tokens: int, trace: Trace, limits: Iterable[int]) -> None:
    """Raises Unsupported unless the result is what the model computes at the first limit that it reaches."""
    given = _given_to_tokens(tape)
    for value in numberings(tape, tokens):
        with tape.replacing(value):
            _add_numbering(tape, value, tokens)
    column_readers = {value for value in tape.values if value.target is InputColumn}
    changed = [index for index, value in enumerate(given) if column_readers & needed_for([value])]
    for limit in limits:
        span = Span(tokens, past=limit - tokens)
        with suppress(*SPAN_ERRORS):
            ours = list(map(Evaluator(tape, span), (given[index] for index in changed)))
            break
    else:
        raise Unsupported("the model picks tokens by their place in the input")
    try:
        far = trace(span)
    except SPAN_ERRORS as error:
        raise Unsupported("it does not run with transformers' usual cache", detail=repr(error)) from error
    theirs, evaluate = _given_to_tokens(far), Evaluator(far, span)
    if len(theirs) != len(given) or not all(map(torch.equal, ours, (evaluate(theirs[i]) for i in changed))):
        raise Unsupported("the model numbers tokens by their place in the input, not by position_ids")


def _add_numbering(tape: Tape, value: Value, tokens: int) -> None:
    positions = tape.input("positions")
    columns = tape.add_view(aten.view.default, tape.add(positions.like, InputColumn, x=positions), [tokens])
    if value.target is aten.slice.Tensor:
        whole, dim, start, *_ = value.args
        places = tape.add(columns.like, aten.add.Tensor, columns, (start or 0) % whole.like.shape[dim])
        tape.add(value.like, aten.index_select.default, whole, dim, places)
    else:
        start = 0 if value.target is aten.arange.default else value.args[0]
        typed = tape.add(value.like, TO_COPY, columns, dtype=value.like.dtype)
        tape.add(value.like, aten.add.Tensor, typed, start)


def _given_to_tokens(tape: Tape) -> list[Value]:
    """What the tokens meet that does not follow from them, in order."""
    needed = needed_for([tape.result])
    readers = (value for value in tape.values if value in needed and value.depends == Depends.TOKENS)
    return [x for value in readers for x in value.inputs if x.depends != Depends.TOKENS]
