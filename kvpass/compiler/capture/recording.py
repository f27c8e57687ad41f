"""Records `(token_ids[1, T], positions[1, T]) -> logits`, without the cache."""

import contextlib
import functools
import inspect
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from kvpass.compiler.capture.attention import IMPLEMENTATION, capturing
from kvpass.compiler.capture.by_hand.long_texts import LONGEST, proven_patterns
from kvpass.compiler.capture.by_hand.matching import find_attention
from kvpass.compiler.capture.by_hand.rewriting import rewrite_attention
from kvpass.compiler.capture.call_trace import traced
from kvpass.compiler.capture.columns import FARTHEST, number_by_columns, numberings
from kvpass.compiler.capture.looped_experts import record_looped_experts
from kvpass.compiler.capture.mixers import record_mixers
from kvpass.compiler.capture.recorder import Recorder
from kvpass.compiler.capture.spans import Span, Trace, likely_limits
from kvpass.compiler.capture.tape import Tape
from kvpass.errors import Unsupported
from kvpass.kernels.ops.recurrent import MIXERS
from kvpass.passes.captured_ops import CausalAttention, Embedded
from kvpass.passes.graph import Depends
from kvpass.upstream.transformers_private import (
    attention_implementation,
    set_attention_implementation,
    set_experts_implementation,
)
from kvpass.weights.model_tensors import configs_of, named_tensors, replicate

_TOKENS, _MORE_TOKENS = 7, 4


def record(model: PreTrainedModel, tokens: int = _TOKENS) -> Tape:
    """Leaves the model, its config and the random generator as they were."""
    tape, trace = _with_attention(model, tokens)
    if (layers := attention_layers(tape)) or not any(value.target in MIXERS for value in tape.values):
        _check_layers(model, layers)
    if counted := len(numberings(tape, tokens)):
        # Something else may have as many places as there are tokens.
        if len(numberings(trace(Span(tokens + _MORE_TOKENS)), tokens + _MORE_TOKENS)) < counted:
            return record(model, tokens + _MORE_TOKENS)
        longest = min([FARTHEST, *(layer.longest for layer in layers if layer.longest)])
        number_by_columns(tape, tokens, trace, likely_limits(model, tokens, max(tokens, longest)))
    return tape


def record_as_written(model: PreTrainedModel, tokens: int = _TOKENS) -> Tape:
    """With no op replaced, and nothing proven."""
    return _trace(model, IMPLEMENTATION, Span(tokens))


def _with_attention(model: PreTrainedModel, tokens: int) -> tuple[Tape, Trace]:
    """A tape on which attention is CausalAttention, and what makes more such tapes."""
    trace: Trace = functools.partial(_trace, model, IMPLEMENTATION)
    tape = trace(span := Span(tokens))
    if attention_layers(tape) or not find_attention(tape):
        return tape, trace

    # Code that attends by hand needs the masks that it was written for.
    own = functools.partial(_trace, model, attention_implementation(model.config))
    with traced():
        tape = own(span)
        patterns, longest = proven_patterns(tape, span, own, likely_limits(model, tokens, LONGEST))
    rewritten = functools.partial(rewrite_attention, patterns=patterns, longest=longest)
    return rewritten(tape), lambda span: rewritten(own(span))


def _trace(model: PreTrainedModel, attention: str | None, span: Span) -> Tape:
    # Models built from one config object share it, so the attention is switched on a copy.
    replica, tokens = replicate(model), span.tokens
    for config in configs_of(replica):
        set_attention_implementation(config, attention or "eager")
        set_experts_implementation(config, IMPLEMENTATION)

    recorder = Recorder(named_tensors(replica), None if span.reads_past else tokens)
    with torch.inference_mode(False), torch.no_grad():
        token_ids = torch.ones(1, tokens, dtype=torch.long, device=model.device)
        positions, arguments = span.positions(model.device), span.arguments(replica)
        recorder.add_input("token_ids", token_ids, Depends.TOKENS)
        recorder.add_input("positions", positions, Depends.POSITION)
        for name, module in replica.named_modules():
            module.register_forward_pre_hook(lambda *_, name=name: recorder.modules.append(name))
            module.register_forward_hook(recorder.leave_module)
        _mark_embeddings(replica, recorder, tokens)
        record_mixers(replica, recorder)
        record_looped_experts(replica, recorder)
        with capturing(recorder, attention_implementation(model.config)):
            logits = plain_forward(replica, token_ids, positions, **arguments).logits
        return recorder.finish(logits)


def signature_of(tape: Tape) -> str:
    """The same for any two tapes that the passes would make the same plan of."""
    text = f"{torch.__version__}{_own_source()}{tape.text()}"
    return xxhash.xxh3_128_hexdigest(text.encode(errors="backslashreplace"))


@functools.cache
def _own_source() -> str:
    state = xxhash.xxh3_128()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        state.update(path.read_bytes())
    return state.hexdigest()


def attention_layers(tape: Tape) -> list[CausalAttention]:
    return [CausalAttention(**value.kwargs) for value in tape.values if value.target is CausalAttention]


def _mark_embeddings(model: PreTrainedModel, recorder: Recorder, tokens: int) -> None:
    def mark(_: nn.Module, __: Any, output: Any) -> Tensor | None:
        is_of_tokens = isinstance(output, Tensor) and output.shape[:-1] == (1, tokens)
        return recorder.call_opaque(Embedded(x=output)) if is_of_tokens else None

    with contextlib.suppress(NotImplementedError):
        model.get_input_embeddings().register_forward_hook(mark)


def _check_layers(model: PreTrainedModel, layers: list[CausalAttention]) -> None:
    if not layers:
        raise Unsupported(
            "its tokens meet in a way that kvpass does not know as attention or as a recurrence"
        )
    # The trace ran without a cache, and a sliding cache forgets keys whatever the mask says.
    cached = DynamicCache(config=model.config.get_text_config(decoder=True)).layers
    kept: dict[int | None, Any] = {
        index: getattr(layer, "sliding_window", None) for index, layer in enumerate(cached)
    }
    for layer in layers:
        if (limit := kept.get(layer.cache_index)) and not 0 < layer.window <= limit:
            raise Unsupported("its cache keeps fewer keys than its attention mask shows")


def plain_forward(model: PreTrainedModel, token_ids: Tensor, positions: Tensor, **settings: Any) -> Any:
    return model(**plain_inputs(model, token_ids, positions) | settings, return_dict=True)


def plain_inputs(model: PreTrainedModel, token_ids: Tensor, positions: Tensor) -> dict[str, Tensor]:
    # With no mask, transformers would search the positions for packed sequences.
    mask = torch.ones(token_ids.shape, dtype=torch.long, device=token_ids.device)
    inputs = {"input_ids": token_ids, "attention_mask": mask}
    if "position_ids" in inspect.signature(model.forward).parameters:
        inputs["position_ids"] = positions
    return inputs
