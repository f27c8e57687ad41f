"""`generate_batch` against transformers' own, and how the time of a batch grows with its rows."""

import argparse
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

import kvpass
from benchmarks.arguments import Parser, count
from benchmarks.prompts import BUILT_IN, read_prompts
from benchmarks.tables import print_row
from kvpass.text.prompts import encode

_PAGE = 64
_SHORT_PROMPT, _SHORT_REPLY = (8, 24), 8
# transformers attends over the KV of all requests in a step, so fewer at once can be faster.
_PEER_SETTINGS = ((1, 512), (4, 256), (16, 1024))


def main() -> None:
    tests = {test.__name__: test for test in (peer, prompts, rows)}
    parser = Parser(__doc__)
    parser.add_choices("--tests", tests)
    parser.add_argument("--prompts", type=Path, help="JSON Lines in Spec-Bench's form; else built-in ones")
    parser.add_argument("--count", type=count, default=64, help="of the prompts, taken evenly from them all")
    parser.add_argument("--new-tokens", type=count, default=128)
    parser.add_argument(
        "--peer",
        type=count,
        nargs=2,
        action="append",
        metavar=("REQUESTS", "TOKENS"),
        help="transformers' limits for a step; may be repeated. By default three are tried",
    )
    parser.add_argument("--rows", type=count, default=256, help="and then ten times as many")
    parser.add_argument("--cache-memory", default="256MiB", help="for those rows")
    args = parser.start()
    for name in args.tests:
        print(f"\n{tests[name].__doc__}\n", flush=True)
        tests[name](args)


def peer(args: argparse.Namespace) -> None:
    """Greedy replies from an empty cache: seconds, new tokens a second, and kvpass's speed-up."""
    tokenizer, texts = (
        AutoTokenizer.from_pretrained(args.model),
        read_prompts(args.prompts) if args.prompts else BUILT_IN,
    )
    chosen = texts[:: max(1, len(texts) // args.count)][: args.count]
    asked = [encode(tokenizer, [{"role": "user", "content": text}])[0].tolist() for text in chosen]
    model = AutoModelForCausalLM.from_pretrained(args.model)
    config = GenerationConfig(
        max_new_tokens=args.new_tokens, eos_token_id=model.generation_config.eos_token_id
    )
    print(f"{len(asked)} prompts of {sum(map(len, asked))} tokens in all, at {model.dtype}.\n")

    def measure(name: str, made: Any, batching: ContinuousBatchingConfig | None) -> list[list[int]]:
        seconds, replies = _timed(lambda: _replies(made.generate_batch(asked, config, batching)))
        rates.append(sum(map(len, replies)) / seconds)
        print_row(name, f"{seconds:.1f}", f"{rates[-1]:.1f}", f"{rates[0] / rates[-1]:.2f}x")
        return replies

    rates: list[float] = []
    ours = _optimized(args)
    together = measure("kvpass", ours, None)
    blocks = sum((len(prompt) + args.new_tokens) // _PAGE + 2 for prompt in asked)
    for requests, tokens in args.peer or _PEER_SETTINGS:
        # Flash attention would be fetched from the hub.
        batching = ContinuousBatchingConfig(
            page_size=_PAGE,
            num_blocks=2 * blocks,
            max_requests_per_batch=requests,
            max_batch_tokens=tokens,
            auto_switch_to_flash=False,
        )
        measure(f"transformers, {requests} requests and {tokens} tokens a step", model, batching)
    kvpass.cache(ours).clear()
    alone = (
        ours.generate(**_padded([prompt]), generation_config=config)[0, len(prompt) :] for prompt in asked
    )
    same = sum(one.tolist() == reply for one, reply in zip(alone, together, strict=True))
    print(f"\n{rates[0] / max(rates[1:]):.2f}x its best. {same} of {len(asked)} replies are the same alone.")


def prompts(args: argparse.Namespace) -> None:
    """`generate_batch` on short prompts: how many, seconds, and the multiple of the first."""
    config = GenerationConfig(max_new_tokens=_SHORT_REPLY)
    _tenfold(args, lambda model, asked: _replies(model.generate_batch(asked, config)))


def rows(args: argparse.Namespace) -> None:
    """`generate` on short padded rows: how many, seconds, and the multiple of the first."""
    settings = {"max_new_tokens": _SHORT_REPLY, "do_sample": False, "eos_token_id": None}
    _tenfold(args, lambda model, asked: model.generate(**_padded(asked), **settings))


def _tenfold(args: argparse.Namespace, run: Callable[[Any, list[list[int]]], object]) -> None:
    model, chance, times = _optimized(args, cache_memory=args.cache_memory), random.Random(0), []
    for size in (args.rows, 10 * args.rows):
        ids = range(model.config.vocab_size)
        asked = [chance.choices(ids, k=chance.randint(*_SHORT_PROMPT)) for _ in range(size)]
        kvpass.cache(model).clear()
        times.append(_timed(lambda asked=asked: run(model, asked))[0])
        print_row(size, f"{times[-1]:.1f}", f"{times[-1] / times[0]:.1f}x")


def _optimized(args: argparse.Namespace, **options: Any) -> Any:
    model = kvpass.optimize(AutoModelForCausalLM.from_pretrained(args.model), strict=True, **options)
    model.generate_batch([[1, 2, 3]], max_new_tokens=2)
    return model


def _replies(outputs: dict[str, Any]) -> list[list[int]]:
    if errors := [output.error for output in outputs.values() if output.error]:
        raise SystemExit(f"A request failed: {errors[0]}")
    return [output.generated_tokens for output in outputs.values()]


def _padded(asked: list[list[int]]) -> dict[str, Any]:
    ids = pad_sequence(list(map(torch.tensor, asked)), True, padding_value=-1, padding_side="left")
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


if __name__ == "__main__":
    main()
