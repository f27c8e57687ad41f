"""`verify`: judges an optimized model's answers against unoptimized transformers."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvpass.api import causal_lm_in, optimized_generate
from kvpass.errors import KVPassError
from kvpass.kernels.interpreter import NARROW_DTYPES
from kvpass.weights.model_tensors import sharing_tensors

NEAR_TIE = 1e-4
_PROMPTS = (
    "The three laws of motion can be stated simply. The first",
    "def merge_sorted(left, right):\n    result = []\n",
    "Dear neighbour,\n\nThank you for watering the plants while we were",
    "Question: A train covers 150 km in 2.5 hours. How fast does it go?\nAnswer:",
)
Prompt = str | list[dict[str, Any]]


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
    repeatable: bool  # a second run gave the same logits, bit for bit
    difference: Difference | None
    # For a 16-bit model: the mean distance of its logits from fp32's, and of transformers' own.
    error: float | None
    baseline_error: float | None

    def __str__(self) -> str:
        parts = [f"{self.new_tokens} tokens identical"]
        if (d := self.difference) is not None:
            parts = [f"token {d.index} is {d.token!r}, not {d.baseline_token!r} (margin {d.margin:.2g})"]
        if self.error is not None:
            parts.append(f"logit error {self.error:.2g} against transformers' {self.baseline_error:.2g}")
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

    def __bool__(self) -> bool:
        return self.ok

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        head = f"kvpass verify: {'ok' if self.ok else 'FAILED'} ({self.rule})"
        return "\n  ".join([head, *map(str, self.comparisons)])


def verify(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Prompt] | str | None = None,
    baseline: nn.Module | None = None,
    *,
    max_new_tokens: int = 32,
) -> Verdict:
    """Generates greedily from each prompt, twice with kvpass and once without, and compares.

    A prompt is a text, or a list of chat messages. The baseline is the model's own original code,
    unless another model is given.
    """
    generate = optimized_generate(model)
    original = generate.model if baseline is None else causal_lm_in(baseline)
    prompts = _PROMPTS if prompts is None else [prompts] if isinstance(prompts, str) else prompts
    if not prompts:
        raise KVPassError("There are no prompts to verify. Pass at least one, or None for the built-in ones.")
    is_compiled = generate.current_engine() is not None
    is_narrow = generate.model.dtype in NARROW_DTYPES
    # transformers' own 16-bit run sets the bar, whatever dtype a given baseline has.
    yardsticks = (_in_fp32(original), generate.model) if is_narrow else None

    comparisons = []
    for prompt in prompts:
        ids = _encode(tokenizer, prompt).to(generate.model.device)
        # To the engine, `use_cache` says only whether to return a copy of the KV.
        ours, again = (_greedy(generate, ids, max_new_tokens, use_cache=not is_compiled) for _ in range(2))
        last = generate.report().last
        accelerated = last is not None and last.accelerated
        unoptimized = functools.partial(type(original).generate, original)
        theirs = _greedy(unoptimized, ids.to(original.device), max_new_tokens, use_cache=True)
        logits = torch.cat(ours.logits)
        errors = _errors(logits, ours.sequences, *yardsticks) if yardsticks and accelerated else (None, None)
        repeatable = torch.equal(logits, torch.cat(again.logits))
        text = prompt if isinstance(prompt, str) else str(prompt[-1].get("content"))
        difference = _first_difference(ours, theirs, ids.shape[1], tokenizer)
        comparisons.append(Comparison(text, len(logits), accelerated, repeatable, difference, *errors))
    return _judge(comparisons)


def _judge(comparisons: list[Comparison]) -> Verdict:
    if not any(c.accelerated for c in comparisons):
        return Verdict(all(c.difference is None for c in comparisons), "nothing ran on kvpass", comparisons)
    if any(c.error is not None for c in comparisons):
        rule = "logits at least as close to fp32 as transformers' own"
        agree = sum(c.new_tokens * ((c.error or 0) - (c.baseline_error or 0)) for c in comparisons) <= 0
    else:
        rule = f"the same tokens, but for ties within {NEAR_TIE:g}"
        agree = all(c.difference is None or c.difference.margin <= NEAR_TIE for c in comparisons)
    return Verdict(agree and all(c.repeatable for c in comparisons), rule, comparisons)


def _encode(tokenizer: PreTrainedTokenizerBase, prompt: Prompt) -> Tensor:
    if isinstance(prompt, str):
        return tokenizer(prompt, return_tensors="pt")["input_ids"]
    if not isinstance(prompt, list) or not all(isinstance(message, dict) for message in prompt):
        raise KVPassError(
            f"A prompt must be a text or a list of chat messages, but one is {type(prompt).__name__}."
        )
    chat = tokenizer.apply_chat_template(
        prompt, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    return chat["input_ids"]


def _greedy(generate: Callable[..., Any], ids: Tensor, max_new_tokens: int, use_cache: bool) -> Any:
    plain = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "max_new_tokens": max_new_tokens}
    details = {
        "return_dict_in_generate": True,
        "output_logits": True,
        "output_scores": True,
        "use_cache": use_cache,
    }
    return generate(ids, attention_mask=torch.ones_like(ids), cache_implementation=None, **plain, **details)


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
def _errors(
    logits: Tensor, text: Tensor, exact: PreTrainedModel, rounded: PreTrainedModel
) -> tuple[float, float]:
    """All three see the same tokens, so the comparison holds even where their own texts would part."""

    def logits_of(model: PreTrainedModel) -> Tensor:
        ids = text[:, :-1].to(model.device)
        return model(ids, use_cache=False, return_dict=True).logits[0, -len(logits) :].to(logits)

    truth = logits_of(exact)
    return float((logits - truth).abs().mean()), float((logits_of(rounded) - truth).abs().mean())


class _Widened(nn.Module):
    def forward(self, tensor: Tensor) -> Tensor:
        return tensor.float()


def _in_fp32(model: PreTrainedModel) -> PreTrainedModel:
    """The model in fp32, with each weight widened only while it is used, so that no copy is held."""
    twin = sharing_tensors(model)
    for module in list(twin.modules()):
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in own:
            if tensor.dtype in NARROW_DTYPES:
                # A tensor object of its own, as registering counts as an edit of it.
                is_parameter = isinstance(tensor, nn.Parameter)
                setattr(module, name, nn.Parameter(tensor.data) if is_parameter else tensor.data)
                parametrize.register_parametrization(module, name, _Widened(), unsafe=True)
    return twin
