"""What each unit of this CPU gains: a variant of the kernels against the one that it extends."""

import argparse
from collections.abc import Callable
from statistics import median

import torch
import transformers

from benchmarks.contestants import Generate, in_turns
from benchmarks.machine import describe_cpu
from kvpass.kernels.cpu.variants import backend_of, native_backends, variant_statuses

_WORK: dict[str, Callable[[Generate], float]] = {
    "decode": lambda contestant: contestant.decode(32),
    "prefill 16": lambda contestant: contestant.prefill(16),
    "prefill 512": lambda contestant: contestant.prefill(512),
}


def _on(variant: str, model: str, weights: str) -> Generate:
    """No option names a variant, so this makes it the one behind its backend."""
    native_backends()[backend := backend_of(variant)] = variant
    options = {"backend": backend, "weights": None if weights == "bf16" else weights, "reuse": "off"}
    contestant = Generate(variant, model, torch.bfloat16, options)
    assert contestant.model.generate.current_engine().decoder.backend.variant == variant
    return contestant


def main() -> None:
    bases = {status.name: status.base for status in variant_statuses() if status.base and not status.obstacle}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--variants", nargs="+", choices=list(bases), default=list(bases))
    parser.add_argument("--weights", nargs="+", choices=(kinds := ["bf16", "int8", "int4"]), default=kinds)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    if min(args.rounds, args.threads) < 1:
        parser.error("rounds and threads must be at least 1")
    torch.set_num_threads(args.threads)
    transformers.logging.disable_progress_bar()

    print(f"{args.model}, {args.threads} threads of {describe_cpu()}")
    print("Tokens a second, as medians of the rounds. A ratio is the median of the rounds' ratios.\n")
    print("| variant | against | weights | " + " | ".join(_WORK) + " |\n" + "|---" * (3 + len(_WORK)) + "|")
    for variant in args.variants:
        for weights in args.weights:
            pair, cells = [_on(name, args.model, weights) for name in (variant, bases[variant])], []
            for measure in _WORK.values():
                ours, theirs = in_turns(pair, args.rounds, measure).values()
                ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
                cells.append(f"{median(ours):.0f} / {median(theirs):.0f} = {ratio:.2f}")
            print(f"| `{variant}` | `{bases[variant]}` | {weights} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
