"""`verify`: judges an optimized model's answers against unoptimized transformers."""

import dataclasses
import functools
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvpass.api import optimized_generate
from kvpass.causal_lm import causal_lm_in
from kvpass.errors import KVPassError
from kvpass.kernels.interpreter import NARROW_DTYPES
from kvpass.weights.model_tensors import sharing_tensors

NEAR_TIE = 1e-4
# The mean KL divergence that a lossy `kv` may add: four times what it is held to on long prose.
MOST_DIVERGENCE = {"int8": 0.004, "int4": 0.02}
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
    repeatable: bool  # a second run, on a cache hit, gave the same logits
    difference: Difference | None
    # For a 16-bit model: the mean distance of its logits from fp32's, and of transformers' own.
    error: float | None
    baseline_error: float | None
    divergence: float | None = None  # with a lossy `kv`: the mean KL divergence from the fp32 result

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
    """Generates greedily from each prompt, with kvpass cold and on a cache hit, and without kvpass.

    A prompt is a text, or a list of chat messages. The baseline is the model's own original code,
    unless another model is given.
    """
    generate = optimized_generate(model)
    original = generate.model if baseline is None else causal_lm_in(baseline)
    if prompts is None:
        prompts = [*_PROMPTS, _LONG_PROMPT] if generate.options.kv else _PROMPTS
    prompts = [prompts] if isinstance(prompts, str) else prompts
    if not prompts:
        raise KVPassError("There are no prompts to verify. Pass at least one, or None for the built-in ones.")
    engine, kv = generate.current_engine(), generate.options.kv
    is_narrow = generate.model.dtype in NARROW_DTYPES
    exact = _in_fp32(original) if is_narrow or kv else None
    # torch's sums depend on how many tokens are in a step.
    on_torch = engine and (engine.decoder.backend.name == "torch" or engine.decoder.backend.ops_left_to_torch)

    comparisons = []
    for prompt in prompts:
        ids = _encode(tokenizer, prompt).to(generate.model.device)
        # A salt of its own makes the first run cold without clearing the user's cache.
        salted = functools.partial(generate, cache_salt=f"verify {secrets.token_hex()}")
        # To the engine, `use_cache` says only whether to return a copy of the KV.
        ours, again = (_greedy(salted, ids, max_new_tokens, use_cache=engine is None) for _ in range(2))
        last = generate.report().last
        accelerated = last is not None and last.accelerated
        unoptimized = functools.partial(type(original).generate, original)
        theirs = _greedy(unoptimized, ids.to(original.device), max_new_tokens, use_cache=True)
        logits = torch.cat(ours.logits)
        error = baseline_error = divergence = None
        if exact is not None and accelerated:
            # All see the same tokens, so the comparison holds even where their own texts would part.
            truth = _logits_of(exact, ours.sequences, like=logits)
            if kv:
                divergence = _divergence(logits, truth)
            else:
                # transformers' own 16-bit run sets the bar, whatever dtype a given baseline has.
                rounded = _logits_of(generate.model, ours.sequences, like=logits)
                error, baseline_error = (float((x - truth).abs().mean()) for x in (logits, rounded))
        if on_torch:
            repeatable = _divergence(again.logits[0], ours.logits[0]) <= MOST_DIVERGENCE["int8"]
        else:
            repeatable = torch.equal(logits, torch.cat(again.logits))
        text = prompt if isinstance(prompt, str) else str(prompt[-1].get("content"))
        difference = _first_difference(ours, theirs, ids.shape[1], tokenizer)
        comparisons.append(
            Comparison(
                text, len(logits), accelerated, repeatable, difference, error, baseline_error, divergence
            )
        )
    return _judge(comparisons, kv)


def _judge(comparisons: list[Comparison], kv: str | None) -> Verdict:
    if not any(c.accelerated for c in comparisons):
        return Verdict(all(c.difference is None for c in comparisons), "nothing ran on kvpass", comparisons)
    if kv is not None:
        rule = f"a mean KL divergence from fp32 of at most {MOST_DIVERGENCE[kv]:g}, as kv={kv!r} is lossy"
        agree = sum(c.new_tokens * ((c.divergence or 0) - MOST_DIVERGENCE[kv]) for c in comparisons) <= 0
    elif any(c.error is not None for c in comparisons):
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
def _logits_of(model: PreTrainedModel, text: Tensor, like: Tensor) -> Tensor:
    logits = model(text[:, :-1].to(model.device), use_cache=False, return_dict=True).logits
    return logits[0, -len(like) :].to(like)


def _divergence(logits: Tensor, truth: Tensor) -> float:
    ours, true = logits.log_softmax(-1), truth.log_softmax(-1)
    return float(torch.where(true.isneginf(), 0, true.exp() * (true - ours)).sum(-1).mean())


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
