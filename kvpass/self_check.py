"""Runs a few tokens through both the original model and a new decoder, and compares."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from kvpass.capture.trace import plain_forward
from kvpass.errors import Unsupported
from kvpass.kernels.step import Step
from kvpass.runtime.decoder import Decoder
from kvpass.transformers_private import CACHE_ARGUMENT, prepares_own_inputs
from kvpass.weights.model_tensors import sharing_tensors, wrappers_of
from kvpass.weights.packed_tensor import format_of

# Not the number that models are captured with, so that anything baked in from that shows.
_TOKENS = 6
# The error allowed, as a share of the values' spread. A 16-bit original is itself far from exact.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.3}
# The kernels round a packed matrix's inputs to 8 bits, and the original code does not.
_TOLERANCE_IF_PACKED = 0.3
# At a near tie, rounding decides between two experts. A miscompiled model fails on every text.
_TEXTS_IF_ROUTED = 6


def self_check(model: PreTrainedModel, decoder: Decoder) -> None:
    """Raises Unsupported if the logits differ, and sets `decoder.matches_own_cache`."""
    count = min(_TOKENS, decoder.positions.end, decoder.plan.stable_length or _TOKENS)
    tokens = [(2 * i + 1) * decoder.vocabulary // (2 * count + 7) for i in range(count)]
    is_routed = any(instruction.op == "expert_linear" for instruction in decoder.plan.instructions())
    for shift in range(1, _TEXTS_IF_ROUTED if is_routed else 1):
        with contextlib.suppress(Unsupported):
            return _compare(model, decoder, [(token + shift) % decoder.vocabulary for token in tokens])
    return _compare(model, decoder, tokens)


def _compare(model: PreTrainedModel, decoder: Decoder, tokens: list[int]) -> None:
    positions = list(range(count := len(tokens)))
    with torch.no_grad():
        ids, numbers = torch.tensor([[tokens], [positions]], device=model.device)
        original = plain_forward(_unwrapped(model), ids, numbers, use_cache=True)
    # Trained models put huge values in the first token and cancel them at the end, which in 16 bits leaves
    # the original's logits there mostly noise. That token is checked through those that read its KV.
    expected = original.logits[0, 1:].float()

    # In two steps, so that the last token reads the others from the pool.
    with torch.inference_mode():
        decoder.kv.reserve({})
        earlier = decoder(Step(tokens[:-1], positions[:-1], [count - 1], [[0]], positions[1:-1], [[0]]))
        # Twice, as on a GPU the first step of a shape is recorded, and all others are replayed.
        for token in (0, tokens[-1]) if model.device.type == "cuda" else tokens[-1:]:
            last = decoder(Step([token], positions[-1:], [1], [[0]], [0], [[0]]))
    actual = torch.cat([earlier, last])

    # Some models forbid tokens with a huge negative logit, which would swamp the spread.
    usable = expected.abs() < 1e4
    if actual.shape != expected.shape or not usable.any() or not torch.equal(actual.abs() < 1e4, usable):
        raise Unsupported("the compiled model and the original disagree on which logits are finite")
    tolerance = max(_TOLERANCE[parameter.dtype] for parameter in model.parameters())
    if any(map(format_of, model.parameters())):
        tolerance = max(tolerance, _TOLERANCE_IF_PACKED)
    middle = expected.nanmedian(-1, keepdim=True).values

    def is_close(logits: Tensor, rows: slice) -> bool:
        return _is_close(
            (logits - middle[rows])[usable[rows]], (expected - middle)[rows][usable[rows]], tolerance
        )

    if not is_close(actual, slice(None)):
        raise Unsupported("the compiled model's logits differ from the original's in the self-check")
    if prepares_own_inputs(model) and not is_close(_generated_logits(model, ids), slice(-2, None)):
        raise Unsupported("its generate gives forward other inputs than the tokens and their positions")
    cache = original.get(CACHE_ARGUMENT)
    decoder.matches_own_cache = _holds_the_same(getattr(cache, "layers", []), decoder, count, tolerance)


def _generated_logits(model: PreTrainedModel, ids: Tensor) -> Tensor:
    """After the last two tokens, as the original `generate` computes them."""
    twin, prompt = sharing_tensors(model), ids[:, :-1]
    twin.generation_config = GenerationConfig(
        max_new_tokens=2, output_logits=True, return_dict_in_generate=True
    )
    last = int(ids[0, -1])
    output = twin.generate(
        prompt, attention_mask=torch.ones_like(prompt), prefix_allowed_tokens_fn=lambda *_: [last]
    )
    return torch.cat(output.logits)


def check_takes_embeddings(model: PreTrainedModel, decoder: Decoder) -> None:
    """Some models scale what they look up, but not the `inputs_embeds` that they are given."""
    if decoder.takes_embeddings is None:
        unwrapped = _unwrapped(model)
        ids = torch.arange(3, 6, device=unwrapped.device)[None] % decoder.vocabulary
        same = {"attention_mask": torch.ones_like(ids), "use_cache": False, "return_dict": True}
        same["position_ids"] = torch.arange(3, device=ids.device)[None]
        with torch.no_grad():
            expected = unwrapped.forward(input_ids=ids, **same).logits
            given = unwrapped.forward(inputs_embeds=unwrapped.get_input_embeddings()(ids), **same).logits
        decoder.takes_embeddings = _is_close(given, expected, 1e-5)
    if not decoder.takes_embeddings:
        raise Unsupported("the call passes inputs_embeds, which the model treats otherwise than its own")


def _unwrapped(model: PreTrainedModel) -> PreTrainedModel:
    return sharing_tensors(model) if any(map(wrappers_of, model.modules())) else model


def _holds_the_same(cache_layers: list[Any], decoder: Decoder, count: int, tolerance: float) -> bool:
    # Some models cache a compressed form, or let layers share one entry.
    if len(cache_layers) != len(decoder.plan.layers):
        return False
    for index, layer in enumerate(cache_layers):
        theirs = getattr(layer, "keys", None), getattr(layer, "values", None)
        for ours, cached in zip(decoder.read_kv(index, [0], [0], count), theirs, strict=True):
            if not isinstance(cached, Tensor) or not _is_close(ours[:, -1:], cached[0, :, -1:], tolerance):
                return False
    return True


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool((actual.float() - expected).norm() <= tolerance * expected.float().norm())
