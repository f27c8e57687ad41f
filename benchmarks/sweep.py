"""Looks for calls that are slower with kvpass than on plain transformers: `make bench-sweep`."""

import argparse
import itertools
import multiprocessing
import os
import pydoc_data.topics
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedModel

import kvpass
from benchmarks.arguments import Parser
from benchmarks.tables import median_ratio, print_header
from kvpass.weights.model_tensors import replicate

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Llamas with random weights, named by their parameters: layers, width and vocabulary.
_RANDOM = {"0.1M": (2, 64, 256), "26M": (6, 288, 32000)}
_MANY_THREADS = 32


class Case(NamedTuple):
    rows: int
    prompt: int
    new: int  # 0 scores the prompt
    settings: dict[str, Any] = {}  # noqa: RUF012 (never changed)
    surroundings: Callable[[Callable[[], None]], Any] | None = None


@contextmanager
def _many_threads(call: Callable[[], None]) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(_MANY_THREADS)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _beside_a_twin(call: Callable[[], None]) -> Iterator[None]:
    """Another process makes the same call, again and again."""
    forks = multiprocessing.get_context("fork")
    has_begun, parent = forks.Event(), os.getpid()

    def repeat() -> None:
        has_begun.set()
        while os.getppid() == parent:
            call()

    (twin := forks.Process(target=repeat, daemon=True)).start()
    try:
        has_begun.wait()
        yield
    finally:
        twin.kill()
        twin.join()


CASES = {
    "one-token": Case(1, 8, 1),
    "reply": Case(1, 16, 32),
    "sampled": Case(1, 16, 32, {"do_sample": True, "temperature": 1.5, "top_p": 0.95}),
    "with-scores": Case(1, 16, 8, {"return_dict_in_generate": True, "output_scores": True}),
    "beams": Case(1, 16, 16, {"num_beams": 4}),
    "prefill-512": Case(1, 512, 1),
    "scoring-8": Case(1, 8, 0),
    "scoring-512": Case(1, 512, 0),
    "scoring-batch-16": Case(16, 16, 0),
    "batch-16": Case(16, 8, 24),
    "batch-64": Case(64, 4, 8),
    "batch-256": Case(256, 2, 3),
    "32-threads": Case(1, 16, 32, surroundings=_many_threads),
    "two-processes": Case(1, 16, 32, surroundings=_beside_a_twin),
}


def main() -> None:
    parser = Parser(__doc__, model=None, rounds=3)
    kinds = f"hub ids, folders, or {', '.join(_RANDOM)}"
    parser.add_argument("--models", nargs="+", default=[*_RANDOM, _TOKENIZER], help=kinds)
    parser.add_choices("--dtypes", ["bfloat16", "float16", "float32"])
    parser.add_choices("--cases", CASES)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--seconds", type=float, default=2, help="of each case at least, as are the rounds")
    args = parser.start()
    transformers.logging.set_verbosity_error()
    times = "transformers, ms", "kvpass, ms"
    print_header("model", "dtype", "case", "rounds", *times, "kvpass is", "of its usual speed")
    losses = []
    for name in args.models:
        text = _text_for(name)
        for dtype in args.dtypes:
            plain = _model(name, getattr(torch, dtype))
            ours = kvpass.optimize(replicate(plain), backend=args.backend, strict=True)
            for model in (plain, ours):
                for warm_up in (Case(1, 4, 2), Case(1, 4, 0)):
                    _call(model, warm_up, text, is_ours=model is ours)()
            for case in args.cases:
                ratio, figures = _compare(plain, ours, CASES[case], text, args)
                print(f"| {name.rpartition('/')[2]} | {dtype} | {case} | {figures} |", flush=True)
                losses += [f"{name}, {dtype}, {case}"] * (ratio < 1)
            kvpass.restore(ours)
    if losses:
        raise SystemExit("\n  ".join(["\nSlower than transformers:", *losses]))


def _compare(
    plain: PreTrainedModel, ours: PreTrainedModel, case: Case, text: torch.Tensor, least: argparse.Namespace
) -> tuple[float, str]:
    """The contestants take turns, and a ratio is the median of the rounds' ratios."""
    theirs, own = _call(plain, case, text, is_ours=False), _call(ours, case, text, is_ours=True)
    runs = {"theirs": (theirs, case.surroundings), "ours": (own, case.surroundings)}
    runs |= {"usual": (own, None)} if case.surroundings else {}
    times: dict[str, list[float]] = {name: [] for name in runs}
    end = time.perf_counter() + least.seconds
    for number in itertools.count(1):
        for name, (call, surroundings) in list(runs.items())[:: 1 if number % 2 else -1]:
            with surroundings(call) if surroundings else nullcontext():
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
        if number >= least.rounds and time.perf_counter() > end:
            break
    ratios = {name: median_ratio(times[name], times["ours"]) for name in runs}
    ratio = ratios["theirs"]
    cells = [
        len(times["ours"]),
        *(f"{1e3 * median(times[name]):.1f}" for name in ("theirs", "ours")),
        f"{ratio:.2f}×" if ratio >= 1 else f"**{ratio:.2f}×, a loss**",  # noqa: RUF001
        f"{ratios['usual']:.0%}" if "usual" in ratios else "",
    ]
    return ratio, " | ".join(map(str, cells))


def _call(model: PreTrainedModel, case: Case, text: torch.Tensor, is_ours: bool) -> Callable[[], None]:
    ids = text[: case.rows * case.prompt].view(case.rows, -1) % model.config.vocab_size

    @torch.no_grad()
    def call() -> None:
        if not case.new:
            model(ids, labels=ids)
            return
        # With a salt of its own, a call finds neither the KV nor the reply of an earlier one.
        settings = (
            {"do_sample": False} | case.settings | ({"cache_salt": secrets.token_hex()} if is_ours else {})
        )
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=case.new, **settings)

    return call


def _model(name: str, dtype: torch.dtype) -> PreTrainedModel:
    if name in _RANDOM:
        layers, width, vocabulary = _RANDOM[name]
        config = LlamaConfig(
            vocab_size=vocabulary,
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=layers,
            num_attention_heads=width // 32,
        )
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    model.generation_config.eos_token_id = None  # so that every run has its full length
    return model


def _text_for(name: str) -> torch.Tensor:
    tokenizer = AutoTokenizer.from_pretrained(_TOKENIZER if name in _RANDOM else name)
    return tokenizer(pydoc_data.topics.topics["types"][:10_000], return_tensors="pt").input_ids[0]


if __name__ == "__main__":
    main()
