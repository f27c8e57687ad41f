"""`torch.compile`'s kvpass backend against eager and inductor, on the CPU: `make bench-compile`."""

import os
import sys
import tempfile
import time

import torch

from benchmarks.arguments import Parser, count
from benchmarks.contestants import Generate, in_turns
from benchmarks.tables import median_and_range, median_ratio, print_header, print_row


def main() -> None:
    parser = Parser(__doc__, rounds=5)
    parser.add_argument("--decode", type=count, default=64, help="tokens to generate")
    parser.add_argument("--no-inductor", action="store_true", help="leave out the peer that takes minutes")
    args = parser.start()
    # All contestants compile the same `forward`, and share its limit.
    torch.compiler.config.recompile_limit = 32

    compilers = {
        "kvpass": {"backend": "kvpass"},
        "kvpass, int8": {"backend": "kvpass", "options": {"weights": "int8"}},
    }
    if not args.no_inductor:
        compilers["inductor"] = {"backend": "inductor"}
    contestants = [
        Generate(f"eager {n}", args.model, d) for n, d in (("bf16", torch.bfloat16), ("fp32", torch.float32))
    ]
    compile_seconds = {}
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        for name, settings in compilers.items():
            for cache in ("dynamic", "static") if "options" not in settings else ("dynamic",):
                print(f"compiling {name}, {cache} cache", file=sys.stderr)
                contestants.append(
                    contestant := Generate(f"{name}, {cache} cache", args.model, torch.bfloat16)
                )
                compile_seconds[contestant.name] = _compile(contestant, settings, cache, args.decode)

        rates = in_turns(contestants, args.rounds, lambda contestant: contestant.decode(args.decode))

    ours = "kvpass, dynamic cache"
    print_header("contestant", "decode, tokens/s (range)", f"{ours} is", "compile, s")
    for name, own in rates.items():
        seconds = f"{compile_seconds[name]:.0f}" if name in compile_seconds else ""
        print_row(name, median_and_range(own), f"{median_ratio(rates[ours], own):.2f}x", seconds)


def _compile(contestant: Generate, settings: dict, cache: str, tokens: int) -> float:
    """The seconds that a first reply takes more than a second one."""
    if cache == "static":
        contestant.model.generation_config.cache_implementation = cache
    contestant.model.compile(**settings)
    # Or dynamo would remember from earlier contestants which sizes change, and skip a graph.
    torch._dynamo.pgo.reset_code_state()
    times = [time.perf_counter()]
    for _ in range(2):
        contestant.decode(tokens)
        times.append(time.perf_counter())
    return 2 * times[1] - times[0] - times[2]


if __name__ == "__main__":
    main()
