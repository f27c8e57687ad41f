"""Two ranks against one process, each job really launched: `make bench-parallel`."""

import argparse
import json
import sys
from collections import defaultdict
from statistics import median
from typing import Any

from benchmarks.arguments import MODEL, count
from benchmarks.machine import describe_cpu, output_of
from benchmarks.tables import print_header, print_row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-model", default=MODEL)
    parser.add_argument("--tensor-model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--parts", nargs="+", choices=["data", "tensor"], default=["data", "tensor"])
    parser.add_argument("--ranks", type=int, default=2, help="each has one thread")
    parser.add_argument("--rounds", type=count, default=3)
    args = parser.parse_args()
    if args.ranks < 2:
        parser.error("ranks must be at least 2")
    print(f"{describe_cpu()}. Medians of {args.rounds} rounds. A ratio is the median of the rounds' ratios.")
    for part in args.parts:
        model = getattr(args, f"{part}_model")
        results: dict[tuple[int, int], list[dict[str, Any]]] = defaultdict(list)
        for number in range(args.rounds):
            print(f"{part}, round {number + 1} of {args.rounds}", file=sys.stderr)
            for job in [(1, 1), (args.ranks, 1), (1, args.ranks)][:: -1 if number % 2 else 1]:
                results[job].append(_launch(*job, part, model))
        print(f"\n{part} parallel, {model}")
        _print_table(results)


def _launch(ranks: int, threads: int, part: str, model: str) -> dict[str, Any]:
    launcher = "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    job = (
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        "-m",
        "benchmarks.parallel_worker",
        part,
        model,
    )
    return json.loads(output_of(sys.executable, *launcher, *job, env={"OMP_NUM_THREADS": str(threads)}))


def _print_table(results: dict[tuple[int, int], list[dict[str, Any]]]) -> None:
    alone = results[1, 1]
    names = [name for name in alone[0] if name != "tokens"]
    print_header("ranks x threads", *names, "tokens")
    for (ranks, threads), rounds in results.items():
        cells = []
        for name in names:
            ratio = median(ours[name] / theirs[name] for ours, theirs in zip(rounds, alone, strict=True))
            cells.append(f"{median(own[name] for own in rounds):.1f} ({ratio:.2f}x)")
        same = all(own["tokens"] == alone[0]["tokens"] for own in rounds)
        print_row(f"{ranks} x {threads}", *cells, "the same" if same else "DIFFER")


if __name__ == "__main__":
    main()
