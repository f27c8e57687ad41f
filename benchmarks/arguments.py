"""The arguments that most benchmarks take."""

import argparse
from collections.abc import Collection

import torch
import transformers

from benchmarks import avx2
from benchmarks.machine import describe_cpu

MODEL, SMALL_MODEL = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def count(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


class Parser(argparse.ArgumentParser):
    def __init__(self, description: str, model: str | None = MODEL, rounds: int = 0) -> None:
        super().__init__(description=description)
        if model:
            self.add_argument("--model", default=model)
        if rounds:
            self.add_argument("--rounds", type=count, default=rounds)
        self.add_argument("--threads", type=count, default=torch.get_num_threads())

    def add_avx2(self) -> None:
        self.add_argument("--avx2", action="store_true", help="hold all engines to AVX2, without VNNI")

    def add_choices(self, flag: str, choices: Collection[object], **settings: object) -> None:
        """By default all of them."""
        self.add_argument(flag, nargs="+", choices=list(choices), default=list(choices), **settings)

    def start(self) -> argparse.Namespace:
        """Parses, sets the threads, and prints what is measured on what, which is also `title`."""
        args = self.parse_args()
        torch.set_num_threads(args.threads)
        transformers.logging.disable_progress_bar()
        args.title = f"{args.model}, " if "model" in args else ""
        args.title += f"{args.threads} threads of {describe_cpu()}"
        if getattr(args, "avx2", False):
            avx2.hold()
            args.title += ", held to AVX2"
        print(args.title)
        if "rounds" in args:
            print("Medians of the rounds. A ratio is the median of the rounds' ratios.")
        return args
