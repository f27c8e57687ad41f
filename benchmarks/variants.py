"""What each unit of this CPU gains: a variant of the kernels against the one that it extends."""

from collections.abc import Callable
from statistics import median

import torch

from benchmarks.arguments import Parser
from benchmarks.contestants import Generate, in_turns
from benchmarks.tables import median_ratio, print_header, print_row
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
    parser = Parser(__doc__, rounds=5)
    parser.add_choices("--variants", bases)
    parser.add_choices("--weights", ["bf16", "int8", "int4"])
    args = parser.start()
    print_header("tokens/s of a variant", "against", "weights", *_WORK)
    for variant in args.variants:
        for weights in args.weights:
            pair, cells = [_on(name, args.model, weights) for name in (variant, bases[variant])], []
            for measure in _WORK.values():
                ours, theirs = in_turns(pair, args.rounds, measure).values()
                cells.append(f"{median(ours):.0f} / {median(theirs):.0f} = {median_ratio(ours, theirs):.2f}")
            print_row(f"`{variant}`", f"`{bases[variant]}`", weights, *cells)


if __name__ == "__main__":
    main()
