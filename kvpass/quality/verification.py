"""`verify`: judges an optimized model's answers against unoptimized transformers."""

import dataclasses
import functools
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvpass.api import optimized_generate
from kvpass.compiler.capture.recording import plain_inputs
from kvpass.errors import KVPassError
from kvpass.hf.causal_lm import causal_lm_in
from kvpass.hf.settings import GREEDY
from kvpass.kernels.interpreter import NARROW_DTYPES
from kvpass.quality.approximations import Approximation, approximations
from kvpass.quality.baselines import before_rounding, fp32_logits, rounded_by_kvpass
from kvpass.quality.metrics import Metrics, divergence
from kvpass.runtime.scoring import score
from kvpass.text.images import tokenizer_of
from kvpass.text.prompts import Prompt, encode
from kvpass.weights.dispatched import device_of
from kvpass.weights.packed_tensor import format_of

NEAR_TIE = 1e-4
# The mean KL divergence that a lossy `kv` may add: four times what it is held to on long prose.
MAX_KV_DIVERGENCE = {"int8": 0.004, "int4": 0.02, "int3": 0.08, "int2": 0.25}
# The same for weights that kvpass has rounded, and for a quantised checkpoint's 8-bit activations.
MAX_WEIGHT_DIVERGENCE = {"int8": 0.01, "int4": 0.3}
MAX_ACTIVATION_DIVERGENCE = 0.01
_PROMPTS = (
    "The three laws of motion can be stated simply. The first",
    "def merge_sorted(left, right):\n    result = []\n",
    "Dear neighbour,\n\nThank you for watering the plants while we were",
    "Question: A train covers 150 km in 2.5 hours. How fast does it go?\nAnswer:",
)
# Nothing is rounded in a text's first two blocks.
_LONG_PROMPT = "".join(
    f"On day {day} the ferry left at {6 + day % 5} with {day * 37 % 90} passengers. " for day in range(1, 19)
)
# Perplexity needs prose that neither model wrote.
_PROSE = (
    "A lock lets a boat climb a hill. It is a short stretch of canal with a gate at each end, and the water "
    "between the gates can be raised or lowered. A boat that is going up enters at the lower level, and the "
    "gate is shut behind it. The keeper then opens small doors in the upper gate, so that water flows in by "
    "its own weight until both levels are the same. No pump is needed, but every passage sends a lockful of "
    "water downhill, and in a dry summer the highest part of a canal can run short. For that reason the "
    "builders of the eighteenth century dug reservoirs in the hills, and some of them"
)


@dataclass(frozen=True)
class Difference:
    """The first token at which the two texts part."""

    index: int
    token: str
    baseline_token: str
    margin: float  # how far the baseline's own choice was ahead of ours


@dataclass(frozen=True)
class Comparison:
    prompt: str
    new_tokens: int
    accelerated: bool
    repeatable: bool  # a second run, on a cache hit, gave the same logits
    difference: Difference | None
    # For a 16-bit model: the mean distance of its logits from fp32's, and of transformers' own.
    error: float | None
    baseline_error: float | None
    divergence: float | None = None  # if anything is lossy: the new tokens' mean KL divergence from fp32

    def __str__(self) -> str:
        parts = [f"{self.new_tokens} tokens identical"]
        if (d := self.difference) is not None:
            parts = [f"token {d.index} is {d.token!r}, not {d.baseline_token!r} (margin {d.margin:.2g})"]
        if self.error is not None:
            parts.append(f"logit error {self.error:.2g} against transformers' {self.baseline_error:.2g}")
        if self.divergence is not None:
            parts.append(f"KL divergence {self.divergence:.2g}")
        if not self.repeatable:
            parts.append("a second run gave other logits")
        if not self.accelerated:
            parts.append("ran on the original code")
        return f"{self.prompt[:32]!r}: {'; '.join(parts)}"


@dataclass(frozen=True)
class Verdict:
    ok: bool
    rule: str
    comparisons: list[Comparison]
    # If anything is lossy. The perplexities are of the prompts; the rest is over prompts and replies.
    perplexity: float | None = None
    baseline_perplexity: float | None = None
    divergence: float | None = None
    top1_agreement: float | None = None
    # What `reuse="chunks"` and `cache_codec` cost. They have no part in `ok`.
    approximations: list[Approximation] = dataclasses.field(default_factory=list)

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        head = f"kvpass verify: {'ok' if self.ok else 'FAILED'} ({self.rule})"
        figures = []
        if self.perplexity is not None:
            figures.append(f"perplexity {self.perplexity:.4g} against {self.baseline_perplexity:.4g}")
        if self.divergence is not None:
            figures.append(f"KL divergence {self.divergence:.2g}, top-1 agreement {self.top1_agreement:.1%}")
        lines = [head, ", ".join(figures), *map(str, self.approximations), *map(str, self.comparisons)]
        return "\n  ".join(filter(None, lines))


def verify(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Prompt] | str | None = None,
    baseline: nn.Module | None = None,
    *,
    max_new_tokens: int = 32,
) -> Verdict:
    """Generates greedily from each prompt, with kvpass cold and on a cache hit, and without kvpass.

    A prompt is a text, or a list of chat messages. The baseline is the model's own original code,
    or with `weights=` its checkpoint, unless another model is given.
    """
    generate = optimized_generate(model)
    losses = lossy_parts(generate.model, generate.options.kv)
    if prompts is None:
        options = generate.options
        needs_length = options.kv or options.cache_codec or options.reuse == "chunks"
        prompts = [*_PROMPTS, *[_PROSE] * bool(losses), *[_LONG_PROMPT] * bool(needs_length)]
    prompts = [prompts] if isinstance(prompts, str) else prompts
    if not prompts:
        raise KVPassError("There are no prompts to verify. Pass at least one, or None for the built-in ones.")
    original = before_rounding(generate.model) if baseline is None else causal_lm_in(baseline)
    engine = generate.current_engine()
    needs_fp32 = generate.model.dtype in NARROW_DTYPES or losses
    # torch's sums depend on how many tokens are in a step.
    on_torch = engine and (engine.decoder.backend.name == "torch" or engine.decoder.backend.ops_left_to_torch)

    comparisons, metrics, texts = [], Metrics(), []
    for prompt in prompts:
        ids = encode(tokenizer := tokenizer_of(tokenizer), prompt).to(device_of(generate.model))
        # A salt of its own makes the first run cold without clearing the user's cache.
        salted = functools.partial(generate, cache_salt=f"verify {secrets.token_hex()}")
        # To the engine, `use_cache` says only whether to return a copy of the KV.
        runs, accelerated = [], True
        for _ in range(2):
            runs.append(_greedy(salted, ids, max_new_tokens, use_cache=engine is None))
            accelerated &= (last := generate.report().last) is not None and last.accelerated
        ours, again = runs
        unoptimized = functools.partial(type(original).generate, original)
        theirs = _greedy(unoptimized, ids.to(device_of(original)), max_new_tokens, use_cache=True)
        logits = torch.cat(ours.logits)
        texts += [(ids[0].tolist(), ours.sequences[0, ids.shape[1] :].tolist())] * accelerated
        error = baseline_error = lost = None
        if needs_fp32 and engine is not None and accelerated:
            # All see the same tokens, so the comparison holds even where their own texts would part.
            truth = fp32_logits(original, ours.sequences[0, :-1].tolist()).to(logits)
            if losses:
                lost = divergence(logits, truth[-len(logits) :])
                metrics += Metrics.of(score(engine, ours.sequences[0, :-1].tolist()), truth, ids[0, 1:])
            else:
                # transformers' own 16-bit run sets the bar, whatever dtype a given baseline has.
                rounded = _logits_of(generate.model, ours.sequences).to(logits)
                error, baseline_error = (
                    float((x[-len(logits) :] - truth[-len(logits) :]).abs().mean()) for x in (logits, rounded)
                )
        if on_torch:
            repeatable = divergence(again.logits[0], ours.logits[0]) <= MAX_KV_DIVERGENCE["int8"]
        else:
            repeatable = torch.equal(logits, torch.cat(again.logits))
        text = prompt if isinstance(prompt, str) else str(prompt[-1].get("content"))
        difference = _first_difference(ours, theirs, ids.shape[1], tokenizer)
        comparisons.append(
            Comparison(text, len(logits), accelerated, repeatable, difference, error, baseline_error, lost)
        )
    verdict = _judge(comparisons, losses, generate.report().fallbacks)
    verdict = dataclasses.replace(verdict, approximations=approximations(engine, texts) if engine else [])
    return dataclasses.replace(verdict, **metrics.summary() if metrics.tokens else {})  # type: ignore[arg-type]


def lossy_parts(model: PreTrainedModel, kv: str | None) -> dict[str, float]:
    """What is lossy, and the divergence that each may add."""
    losses = {f"{kv=}": MAX_KV_DIVERGENCE[kv]} if kv else {}
    if bits := rounded_by_kvpass(model):
        weights = "int8" if min(bits) == 8 else "int4"
        losses[f"{weights=}"] = MAX_WEIGHT_DIVERGENCE[weights]
    elif any(map(format_of, model.parameters())):
        losses["rounding a quantised checkpoint's activations"] = MAX_ACTIVATION_DIVERGENCE
    return losses


def _judge(comparisons: list[Comparison], losses: dict[str, float], fallbacks: list[str]) -> Verdict:
    if not all(served := [c.accelerated for c in comparisons]):
        share = f"only {sum(served)} of {len(served)} prompts" if any(served) else "nothing"
        return Verdict(False, "; ".join([f"{share} ran on kvpass", *fallbacks]), comparisons)
    if losses:
        most, verb = sum(losses.values()), "is" if len(losses) == 1 else "are"
        rule = f"a mean KL divergence from fp32 of at most {most:g}, as {' and '.join(losses)} {verb} lossy"
        agree = sum(c.new_tokens * ((c.divergence or 0) - most) for c in comparisons) <= 0
    elif any(c.error is not None for c in comparisons):
        rule = "logits at least as close to fp32 as transformers' own"
        agree = sum(c.new_tokens * ((c.error or 0) - (c.baseline_error or 0)) for c in comparisons) <= 0
    else:
        rule = f"the same tokens, but for ties within {NEAR_TIE:g}"
        agree = all(c.difference is None or c.difference.margin <= NEAR_TIE for c in comparisons)
    return Verdict(agree and all(c.repeatable for c in comparisons), rule, comparisons)


def _greedy(generate: Callable[..., Any], ids: Tensor, max_new_tokens: int, use_cache: bool) -> Any:
    outputs = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}
    settings = {"max_new_tokens": max_new_tokens, "use_cache": use_cache, "cache_implementation": None}
    return generate(ids, attention_mask=torch.ones_like(ids), **GREEDY, **outputs, **settings)


def _first_difference(
    ours: Any, theirs: Any, start: int, tokenizer: PreTrainedTokenizerBase
) -> Difference | None:
    pairs = zip(ours.sequences[0, start:].tolist(), theirs.sequences[0, start:].tolist(), strict=False)
    for index, (token, expected) in enumerate(pairs):
        if token != expected:
            scores = theirs.scores[index][0]
            texts = tokenizer.decode([token]), tokenizer.decode([expected])
            return Difference(index, *texts, float(scores[expected] - scores[token]))
    return None


@torch.no_grad()
def _logits_of(model: PreTrainedModel, text: Tensor) -> Tensor:
    ids = text[:, :-1].to(device_of(model))
    inputs = plain_inputs(model, ids, torch.arange(ids.shape[1], device=ids.device)[None])
    return model.forward(**inputs, use_cache=False, return_dict=True).logits[0]
