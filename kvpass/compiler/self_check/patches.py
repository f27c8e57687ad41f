"""More checks for a model that runs patches, as those may act only where no short comparison looks."""

import math
from typing import Any

from transformers import PreTrainedModel

from kvpass.compiler.capture.by_hand.matching import find_attention
from kvpass.compiler.capture.call_trace import Calls, collecting_calls, traced
from kvpass.compiler.capture.recording import record_as_written
from kvpass.compiler.capture.tape import Tape
from kvpass.compiler.self_check.original import Original, Text
from kvpass.errors import Unsupported
from kvpass.runtime.decoder import Decoder

# A long recording's tokens, and the values in its widest activation.
_MAX_TOKENS, _MAX_VALUES = 2100, 1 << 25


def check_patches(model: PreTrainedModel, decoder: Decoder, calls: Calls, text: Text, longest: int) -> None:
    """`calls` are those of the original code, and the plan's first position table ends at `longest`."""
    patches = {key: call for key, call in calls.items() if call.is_patch}
    if not patches:
        return
    with collecting_calls() as captured, traced():
        tape = record_as_written(model)
    # A model's class may bring its own attention and `generate`, as those of transformers do.
    own = {kind.__module__ for kind in type(model).__mro__}
    for key, (code, namespace, _) in patches.items():
        if key not in captured and (module := namespace.get("__name__")) not in own:
            place = "its attention, its cache or its generate"
            raise Unsupported(f"{module}.{code.co_name} is patched into {place}")
    if Original.can_run_uncopied(model):
        itself, replica = Original(model, copies=False), Original(model)
        if itself.hash_ops(decoder.plan, text) != replica.hash_ops(decoder.plan, text):
            raise Unsupported("a patch picks out some of its modules by their identity")
    tokens = min(longest, _MAX_TOKENS, _MAX_VALUES // decoder.vocabulary)
    if by_hand := find_attention(tape):  # each of its heads has a score for each two tokens
        tokens = min(tokens, math.isqrt(_MAX_VALUES // sum(own.product.like.shape[0] for own in by_hand)))
    with traced():
        long = record_as_written(model, tokens)
    if _outline(long) != _outline(tape):
        raise Unsupported("its code computes otherwise when it is given more tokens at once")


def _outline(tape: Tape) -> list[tuple[Any, ...]]:
    """Its ops and their factors. Whole numbers may be sizes."""
    return [
        (value.target, *(a for a in (*value.args, *value.kwargs.values()) if isinstance(a, float)))
        for value in tape.values
    ]
