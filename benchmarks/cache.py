"""The KV cache against its peers. Run it with nothing else running: `make bench-cache`."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch

import kvpass
from benchmarks.arguments import Parser
from benchmarks.bookkeeping import microseconds_a_block
from benchmarks.contestants import Generate, HandedBack, in_turns
from benchmarks.disk import forget_cached_pages
from benchmarks.llama_cpp import LlamaServer
from benchmarks.machine import WORK, figures_of
from benchmarks.openvino_peer import OpenVino
from benchmarks.tables import median_and_range, median_ratio, print_header, print_row

HISTORY, NEW, CONTEXT = 3000, 30, 4096
_DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def main() -> None:
    tests = {test.__name__: test for test in (chat, disk, misses, context, scaling)}
    parser = Parser(__doc__, rounds=9)
    parser.add_choices("--tests", tests)
    parser.add_argument("--no-peers", action="store_true", help="measure kvpass alone")
    args = parser.start()
    WORK.mkdir(parents=True, exist_ok=True)
    for name in args.tests:
        print(f"\n{tests[name].__doc__}", flush=True)
        tests[name](args)


def chat(args: argparse.Namespace) -> None:
    """Milliseconds to the first token, with 3,000 tokens of history and 30 new."""
    ours = _ours(args, "kvpass")
    caching: list[Any] = [ours]
    outside = [] if args.no_peers else [OpenVino(args.model, "fp16", args.threads), *_llamas(args, "f16")]
    if not args.no_peers:
        caching += [
            HandedBack(f"transformers {n}, cache handed back", args.model, t) for n, t in _DTYPES.items()
        ]
    history = ours.new_prompt(HISTORY)
    # With nothing cached, a call is what unoptimized transformers makes on every turn.
    cold = {c.name: c.first_token(history + ours.new_prompt(NEW)) for c in caching + outside}
    times = in_turns(
        caching + outside, args.rounds, lambda c: 1e3 * c.first_token(history + ours.new_prompt(NEW))
    )
    _print_table(times, "times kvpass's")
    print()
    for name, seconds in cold.items():
        ratio = 1e3 * seconds / median(times["kvpass"])
        print(f"With nothing cached, once: {name}: {seconds:.1f} s, {ratio:.0f}x kvpass's hit.")
    for peer in outside:
        peer.close()


def disk(args: argparse.Namespace) -> None:
    """The same prompt in a new process, from files that the system's page cache has dropped."""
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        command = "restart", args.model, args.threads, folder, HISTORY, NEW
        cold, *hits = (forget_cached_pages(Path(folder)) or figures_of(*command) for _ in range(4))
    hit = median(run["seconds"] for run in hits)
    optimize = median(run["optimize"] for run in hits)
    print(f"Cold: {cold['seconds']:.2f} s. With {hits[0]['from_disk']} tokens from disk, median of three:")
    print(f"{hit:.3f} s, {cold['seconds'] / hit:.0f}x as fast. optimize took {optimize:.2f} s before it.")


def misses(args: argparse.Namespace) -> None:
    """Milliseconds for a call that never hits: 128 new tokens in, 16 out. Ten calls a round."""
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        contestants = [
            _ours(args, 'reuse="off"', reuse="off"),
            _ours(args, "the default"),
            _ours(args, "a full cache that evicts", cache_memory="32MiB"),
            _ours(args, "cache_dir, until flushed", cache_dir=folder),
        ]

        def call(contestant: Generate) -> float:
            handle, start = kvpass.cache(contestant.model), time.perf_counter()
            contestant.decode_after(contestant.new_prompt(128), 15)
            handle.flush()
            return 1e3 * (time.perf_counter() - start)

        _print_table(in_turns(contestants, 10 * args.rounds, call), "times the first")


def context(args: argparse.Namespace) -> None:
    """Tokens a second of decode at 4,096 tokens of context."""
    ours = [_ours(args, f"kvpass, {kv or '16-bit'} cache", kv=kv) for kv in (None, "int8", "int4")]
    peers = [] if args.no_peers else [peer for kv in ("f16", "q8_0", "q4_0") for peer in _llamas(args, kv)]
    prompt = ours[0].new_prompt(CONTEXT)
    for contestant in ours + peers:
        contestant.first_token(prompt)
    _print_table(in_turns(ours + peers, args.rounds, lambda c: c.decode_after(prompt, 32)), "times the first")
    for peer in peers:
        peer.close()


def scaling(args: argparse.Namespace) -> None:
    """Microseconds of bookkeeping for a block, by the blocks in a full cache."""
    print_header("blocks", "look-up", "insertion and eviction")
    for blocks, (hit, miss) in microseconds_a_block([1_000, 10_000, 100_000], args.rounds).items():
        print(f"| {blocks:,} | {hit:.1f} | {miss:.1f} |")


def _ours(args: argparse.Namespace, name: str, **options: Any) -> Generate:
    return Generate(name, args.model, torch.bfloat16, options)


def _llamas(args: argparse.Namespace, kv: str) -> list[LlamaServer]:
    """F16 is its faster 16-bit type at decode. A quantised cache needs flash attention."""
    return [
        LlamaServer(args.model, "f16", args.threads, kv, on)
        for on in ([True, False] if kv == "f16" else [True])
    ]


def _print_table(results: dict[str, list[float]], ratio_heading: str) -> None:
    """A ratio is the median of the rounds' ratios to the first contestant."""
    first = next(iter(results.values()))
    print_header("contestant", "median (range)", ratio_heading)
    for name, values in results.items():
        print_row(name, median_and_range(values), f"{median_ratio(values, first):.3f}")


if __name__ == "__main__":
    main()
