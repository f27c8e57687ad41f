"""Speculation against its peers. Run it with nothing else running: `make bench-speculation`."""

import argparse
import contextlib
import os
import random
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, BatchEncoding, PreTrainedModel

import kvpass
from benchmarks import tasks
from benchmarks.arguments import Parser, count
from benchmarks.contestants import Clock
from benchmarks.llama_cpp import LlamaServer
from benchmarks.prompts import read_prompts
from benchmarks.tables import median_and_range, print_header
from kvpass.weights.model_tensors import replicate

_SETTINGS = {
    "sampled": {"do_sample": True, "temperature": 0.7, "top_p": 0.9},
    "hot": {"do_sample": True, "temperature": 1.5, "top_k": 0, "top_p": 1.0},
}
_ROWS = 4


class Reply(NamedTuple):
    tokens: int  # after the first
    seconds: float
    steps: float | None = None
    texts: list[list[int]] | None = None  # only where they must equal plain decoding's


Contestants = dict[str, Callable[[BatchEncoding], Reply]]


def main() -> None:
    parser = Parser(__doc__)
    parser.add_choices("--kinds", ["chat", "sampled", "hot", "rows", "code", "text"])
    parser.add_argument("--weights", choices=["int8", "int4"])
    parser.add_avx2()
    parser.add_argument("--modes", nargs="+", default=["auto"], help="values of speculate, beside off")
    parser.add_argument("--draft", help="a draft model to try on open chat too, with the peers")
    parser.add_argument("--no-peers", action="store_true", help="measure kvpass alone")
    parser.add_argument("--prompts", type=Path, help="Spec-Bench's questions, for open chat")
    parser.add_argument("--count", type=count, default=8, help="prompts of each kind, not counting loops")
    parser.add_argument("--tokens", type=int, default=128, help="the most in a reply")
    parser.add_argument("--first", type=int, default=1000, help="tokens of open chat that count apart")
    parser.add_argument("--seed", type=int, default=0, help="chooses the prompts")
    args = parser.start()
    if args.tokens < 2:
        parser.error("tokens must be at least 2")
    transformers.logging.set_verbosity_error()

    def shuffled(texts: list[str]) -> Iterator[str]:
        return iter(random.Random(args.seed).sample(texts, len(texts)))

    # No prompt is seen twice.
    chat = shuffled(read_prompts(args.prompts, tasks.OPEN_CATEGORIES) if args.prompts else tasks.OPEN_CHAT)
    others = {"code": tasks.code_edits(), "text": tasks.text_edits(), "first": tasks.OPEN_CHAT}
    prompts = defaultdict(
        lambda: chat,
        {kind: shuffled(texts) for kind, texts in others.items() if args.prompts or kind != "first"},
    )
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    with contextlib.ExitStack() as stack:
        os.environ["KVPASS_HOME"] = stack.enter_context(tempfile.TemporaryDirectory())  # as on a new machine
        options = {"weights": args.weights, "strict": True}
        model, _ = kvpass.load(args.model, dtype=torch.bfloat16, speculate="off", **options)
        models = {"off": model} | {
            m: kvpass.optimize(replicate(model), speculate=m, **options) for m in args.modes
        }
        print(f"Up to {args.tokens} tokens a reply.")
        figures = "tokens/s", "times plain", "median (range)", "tokens a step"
        print_header("kind", "prompts (loops)", "contestant", *figures)
        for kind in ("first", *args.kinds):
            settings = {"max_new_tokens": args.tokens} | _SETTINGS.get(kind, {"do_sample": False})
            contestants: Contestants = {name: partial(_ours, own, settings) for name, own in models.items()}
            if kind == "chat" and args.draft:
                contestants |= dict(_with_a_draft_model(replicate(model), settings, args, stack))
            groups = zip(*[prompts[kind]] * (_ROWS if kind == "rows" else 1), strict=False)
            most = {"first": -(-args.first // args.tokens), "rows": -(-args.count // _ROWS)}.get(
                kind, args.count
            )
            _compare(kind, contestants, (_encode(tokenizer, group) for group in groups), most)
            if kind == "first" and (report := kvpass.report(models[args.modes[0]])).draft_bytes:
                print(
                    f"The copy takes {report.draft_bytes / report.weight_bytes:.0%} of the weights.",
                    file=sys.stderr,
                )


def _with_a_draft_model(
    model: PreTrainedModel, settings: dict[str, Any], args: argparse.Namespace, stack: contextlib.ExitStack
) -> Iterator[tuple[str, Callable[[BatchEncoding], Reply]]]:
    draft = AutoModelForCausalLM.from_pretrained(args.draft, dtype=torch.bfloat16)
    yield "draft model", partial(_ours, kvpass.optimize(replicate(model), speculate=draft), settings)
    if args.no_peers:
        return
    yield "transformers, assisted", partial(_unoptimized, model, settings | {"assistant_model": draft})
    # Its default, and a longer draft that ends where the draft model is unsure.
    for most, least_chance in ((3, 0.0), (8, 0.4)):
        options = f"--spec-type draft-simple --spec-draft-n-max {most} --spec-draft-p-min {least_chance}"
        server = LlamaServer(args.model, "bf16", args.threads, "f16", True, args.draft, options)
        stack.callback(server.close)
        yield f"llama.cpp BF16, up to {most} drafted", partial(_served, server, args.tokens)


def _encode(tokenizer: Any, texts: Sequence[str]) -> BatchEncoding:
    chats = [[{"role": "user", "content": text}] for text in texts]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")


def _ours(model: PreTrainedModel, settings: dict[str, Any], inputs: BatchEncoding) -> Reply:
    torch.manual_seed(0)
    texts = model.generate(**inputs, **settings)[:, inputs["input_ids"].shape[1] :].tolist()
    last = kvpass.report(model).last
    tokens = last.new_tokens - len(texts)
    return Reply(tokens, tokens / last.tokens_per_s, tokens / (last.tokens_per_step or 1), texts)


def _unoptimized(model: PreTrainedModel, settings: dict[str, Any], inputs: BatchEncoding) -> Reply:
    model.generate(**inputs, **settings, streamer=(clock := Clock()))
    return Reply(sum(clock.counts[2:]), time.perf_counter() - clock.times[1])


def _served(server: LlamaServer, tokens: int, inputs: BatchEncoding) -> Reply:
    return Reply(*server.reply(inputs["input_ids"][0].tolist(), tokens))


def _compare(kind: str, contestants: Contestants, prompts: Iterator[BatchEncoding], most: int) -> None:
    rounds: list[dict[str, Reply]] = []
    loops = 0
    for inputs in prompts if most else ():
        print(f"{kind}: prompt {len(rounds) + 1}", file=sys.stderr)
        names = list(contestants)
        if len(rounds) % 2:
            names = [names[1], "off", *names[:1:-1]]
        replies = {name: contestants[name](inputs) for name in names[:2]}
        texts = replies["off"].texts or []
        is_loop = kind != "first" and len(texts) == 1 and tasks.loops(texts[0])
        replies |= {name: contestants[name](inputs) for name in ([] if is_loop else names[2:])}
        if any(reply.texts not in (None, texts) for reply in replies.values()):
            raise SystemExit(f"{kind}, prompt {len(rounds) + loops + 1}: speculation changed the tokens.")
        loops += is_loop
        if not is_loop and all(reply.tokens for reply in replies.values()):
            rounds.append(replies)
        if len(rounds) == most:
            break
    for name in contestants if rounds else ():
        print(f"| {kind} | {len(rounds)} ({loops}) | {name} | {_figures(rounds, name)} |", flush=True)


def _figures(rounds: list[dict[str, Reply]], name: str) -> str:
    """The rate is all tokens over all seconds, so that a slow reply weighs what it would for a user."""

    def rate(name: str, rounds: list[dict[str, Reply]]) -> float:
        return sum(r[name].tokens for r in rounds) / sum(r[name].seconds for r in rounds)

    ratios = [rate(name, [replies]) / rate("off", [replies]) for replies in rounds]
    steps = sum(replies[name].steps or 0 for replies in rounds)
    cells = [
        f"{rate(name, rounds):.1f}",
        f"{rate(name, rounds) / rate('off', rounds):.2f}",
        median_and_range(ratios, 2),
        f"{sum(replies[name].tokens for replies in rounds) / steps:.2f}" if steps else "",
    ]
    return " | ".join(cells)


if __name__ == "__main__":
    main()
