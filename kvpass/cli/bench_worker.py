"""One side of `kvpass bench`. A job comes on standard input, and its results go to standard output."""

import contextlib
import functools
import json
import math
import pydoc_data.topics
import secrets
import sys
import time
from statistics import median
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

import kvpass
from kvpass.api import optimized_generate
from kvpass.cli.bench import Results, Workload
from kvpass.cli.flags import Loading
from kvpass.cli.output import warnings_as_lines
from kvpass.errors import KVPassError
from kvpass.hf.settings import GREEDY
from kvpass.options import Options
from kvpass.quality.approximations import approximations
from kvpass.quality.verification import lossy_parts
from kvpass.runtime.scoring import score
from kvpass.text.prompts import encode

# Open questions, as drafts would make an edit or a repeat several times faster.
_TOPICS = (
    "how tides work",
    "why bread rises",
    "what a compiler does",
    "how birds find their way",
    "why the sky is blue",
)
_WINDOW = 1024
_NEW_IN_A_WARM_PROMPT = 1 / 16


def main() -> None:
    job = json.load(sys.stdin)
    with contextlib.suppress(KeyboardInterrupt), warnings_as_lines():
        try:
            results = measure(**job)
        except Exception as error:
            results = {
                "error": str(error) if isinstance(error, KVPassError) else f"{type(error).__name__}: {error}"
            }
        print(f"\n{json.dumps(results)}")


def measure(
    source: str, text: str | None, wants_perplexity: bool, workload: Any, loading: Any, options: Any
) -> Results:
    """Without options, of unoptimized transformers."""
    workload, loading, imports = Workload(**workload), Loading(**loading), psutil.Process().memory_info().rss
    model, tokenizer = loading.optimized(source, Options(**options)) if options else loading.original(source)
    text = text or "\n".join(pydoc_data.topics.topics.values())
    ids = encode(tokenizer, text[: 20 * max(workload.prompt_tokens, workload.perplexity_tokens)])[0].to(
        model.device
    )
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _WINDOW
    if len(ids) < 2:
        raise KVPassError("The text has fewer than two tokens. Give a longer one.")
    if workload.prompt_tokens >= longest:
        raise KVPassError(f"This model's texts have up to {longest} tokens. Lower --prompt-tokens.")

    _token_times(model, ids[:8], 2, "warm-up" if options else None)  # what is done once is not timed
    rounds = [
        _round(model, tokenizer, ids, workload, number, bool(options)) for number in range(workload.rounds)
    ]
    results: Results = {key: median(own[key] for own in rounds) for key in rounds[0]}
    results |= {"memory_bytes": _peak_memory(model.device, imports), "threads": torch.get_num_threads()}
    if options:
        results |= {"backend": (report := kvpass.report(model)).backend, "fallbacks": report.fallbacks}
        results["approximations"] = _approximations(model, ids[:longest].tolist(), workload)
    if wants_perplexity or (options and lossy_parts(model, options["kv"])):
        windows = ids[: workload.perplexity_tokens].split(min(_WINDOW, longest))
        results["perplexity"] = _perplexity(model, windows, bool(options))
    return results


def _approximations(model: Any, ids: list[int], workload: Workload) -> list[Results]:
    """The text's own next tokens stand for a reply."""
    if (engine := optimized_generate(model).current_engine()) is None:
        return []
    length = min(workload.prompt_tokens, len(ids) - 1)
    prompt, reply = ids[:length], ids[length:][: workload.new_tokens]
    return [vars(own) | {"summary": str(own)} for own in approximations(engine, [(prompt, reply)])]


def _round(
    model: Any, tokenizer: Any, ids: Tensor, workload: Workload, number: int, is_optimized: bool
) -> Results:
    # With a salt of its own, a round finds nothing of earlier ones, in memory or on disk.
    timed = functools.partial(_token_times, model, salt=secrets.token_hex() if is_optimized else None)
    prompt = ids.repeat(math.ceil(workload.prompt_tokens / len(ids)))[: workload.prompt_tokens]
    kept = len(prompt) - math.ceil(_NEW_IN_A_WARM_PROMPT * len(prompt))
    [cold] = timed(prompt, 1)
    [warm] = timed(torch.cat([prompt[:kept], prompt[kept:].roll(1) - 1]).clamp(min=0), 1)
    question = f"Explain {_TOPICS[number % len(_TOPICS)]}, at length."
    asked = encode(
        tokenizer, [{"role": "user", "content": question}] if tokenizer.chat_template else question
    )
    seconds = timed(asked[0].to(ids.device), workload.new_tokens)
    return {
        "ttft_cold_s": cold,
        "ttft_warm_s": warm,
        "tokens_per_s": (len(seconds) - 1) / (seconds[-1] - seconds[0]),
    }


def _token_times(model: PreTrainedModel, prompt: Tensor, count: int, salt: str | None) -> list[float]:
    """Seconds from the call's start to each new token. Only an optimized model takes a salt."""
    seconds: list[float] = []

    def note(ids: Tensor, *_: Any, **__: Any) -> Tensor:
        ids[0, -1].item()  # waits for a GPU
        seconds.append(time.perf_counter() - start)
        return ids.new_zeros(1, dtype=torch.bool)

    settings: dict[str, Any] = {"max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
    settings |= GREEDY | {"stopping_criteria": [note]} | ({"cache_salt": salt} if salt else {})
    start = time.perf_counter()
    model.generate(prompt[None], attention_mask=torch.ones_like(prompt[None]), **settings)
    if salt and not ((report := kvpass.report(model)).last and report.last.accelerated):
        raise KVPassError(
            f"There is nothing to compare, as the calls do not run on kvpass: {'; '.join(report.fallbacks)}."
        )
    return seconds


def _peak_memory(device: torch.device, imports: int) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset - imports
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return max(1, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit - imports)


@torch.no_grad()
def _perplexity(model: PreTrainedModel, windows: tuple[Tensor, ...], is_optimized: bool) -> float:
    # Not through the model, which would pass a window that does not fit to the original code.
    engine = optimized_generate(model).current_engine() if is_optimized else None

    def loss_of(ids: Tensor) -> float:
        logits = score(engine, ids.tolist()) if engine else model(ids[None], use_cache=False).logits[0]
        return float(cross_entropy(logits[:-1].float(), ids[1:], reduction="sum"))

    losses = [loss_of(window) for window in windows if len(window) > 1]
    return math.exp(min(sum(losses) / sum(len(window) - 1 for window in windows), 700))
