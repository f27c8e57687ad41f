"""Runs a few tokens through both the original model and a new decoder, and compares."""

import torch
from transformers import PreTrainedModel

from kvpass.capture.trace import forward_without_cache
from kvpass.errors import Unsupported
from kvpass.kernels.step import Step
from kvpass.runtime.decoder import Decoder

# Not the number that models are captured with, so that anything baked in from that shows.
_TOKENS = 5
# The error allowed, as a share of the logits' spread. A 16-bit original is itself far from exact.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.3}


def self_check(model: PreTrainedModel, decoder: Decoder) -> None:
    count = min(_TOKENS, decoder.positions.end, decoder.plan.stable_length or _TOKENS)
    tokens = [(2 * i + 1) * decoder.vocabulary // (2 * count + 7) for i in range(count)]
    positions = list(range(count))
    with torch.no_grad():
        inputs = torch.tensor([[tokens], [positions]], device=model.device)
        expected = forward_without_cache(model, *inputs)[0].float()

    # In two steps, so that the last token reads the others from the pool.
    with torch.inference_mode():
        decoder.kv.reserve(1, limit=1)
        parts = (slice(0, count - 1), slice(count - 1, count))
        steps = [
            Step(tokens[p], positions[p], [p.stop - p.start], [[0]], list(range(p.stop - p.start)))
            for p in parts
        ]
        actual = torch.cat([decoder(step) for step in steps])  # type: ignore[misc]

    # Some models forbid tokens with a huge negative logit, which would swamp the spread.
    usable = expected.abs() < 1e4
    if actual.shape != expected.shape or not usable.any() or not torch.equal(actual.abs() < 1e4, usable):
        raise Unsupported("the compiled model and the original disagree on which logits are finite")
    error = (actual - expected)[usable].square().mean().sqrt()
    spread = (expected - expected.nanmedian(-1, keepdim=True).values)[usable].square().mean().sqrt()
    tolerance = max(_TOLERANCE[parameter.dtype] for parameter in model.parameters())
    if error > tolerance * spread:
        raise Unsupported("the compiled model's logits differ from the original's in the self-check")
