"""What it costs to know that a model is unchanged, against another checkout after `make install`."""

import argparse
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

_TURN, _HISTORY, _NEW = 30, 512, 12
_SETTLE_S = 0.05  # for the last process's threads to stop spinning


def answer(source: str, skipped_ways: int) -> None:
    """In a process of its own. Prints the time of its load, and then a figure for each line that it reads."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer  # noqa: F401 (not timed)
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

    import kvpass

    load, _ = kvpass.load, MODEL_FOR_CAUSAL_LM_MAPPING[type(AutoConfig.from_pretrained(source))]
    if pages := sys.modules.get("kvpass.weights.written_pages"):
        vars(pages)["_WAYS"] = pages._WAYS[skipped_ways:]

    def seconds_for(tokens: list[int], new: int) -> float:
        ids, start = torch.tensor([tokens]), time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=new, max_new_tokens=new)
        return time.perf_counter() - start

    start, history = time.perf_counter(), list(range(1000, 1000 + _HISTORY))
    model, _ = load(source, dtype=torch.bfloat16, speculate="off", strict=True)
    seconds_for(list(range(100, 106)), 1)
    print(time.perf_counter() - start, flush=True)
    for first, line in zip(itertools.count(2000, _TURN), sys.stdin):
        if line == "turn\n":
            print(1000 * seconds_for([*history, *range(first, first + _TURN)], 1), flush=True)
        else:
            seconds_for(history[:8], _NEW)
            print(kvpass.report(model).last.tokens_per_s, flush=True)


class Contestant:
    def __init__(self, checkout: Path, skipped_ways: int, source: str, home: str) -> None:
        script = f"import runpy; runpy.run_path({__file__!r})['answer']({source!r}, {skipped_ways})"
        self._command, self._checkout = [checkout / ".venv/bin/python", "-c", script], checkout
        self._environment = os.environ | {"KVPASS_HOME": home, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        self._process: subprocess.Popen[str] | None = None

    def restart(self) -> float:
        self.stop()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(self._command, cwd=self._checkout, env=self._environment, **pipes)
        return float(self._process.stdout.readline())

    def measure(self, what: str) -> float:
        time.sleep(_SETTLE_S)
        print(what, file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def stop(self) -> None:
        if self._process:
            self._process.communicate()


def _row(label: str, contestants: list[Contestant], run: Callable[[Contestant], float], rounds: int) -> None:
    """In shuffled turns. The first round stores the plans or the history, and is left out."""
    figures: dict[Contestant, list[float]] = {contestant: [] for contestant in contestants}
    for number in range(1 + rounds):
        for contestant in random.Random(number).sample(contestants, len(contestants)):
            figures[contestant].append(run(contestant))
    other, *ours = (values[1:] for values in figures.values())
    ratios = (median(a / b for a, b in zip(values, other, strict=True)) for values in ours)
    print(f"| {label} | {median(other):.3g} |", *(f"{ratio:.2f}x |" for ratio in ratios), flush=True)


def main() -> None:
    from benchmarks.machine import folder_of  # not at the top, which the other checkout runs too

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--loads", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=40, help="of turns, and of replies")
    args, own = parser.parse_args(), Path(__file__).parents[1]
    # From a folder, as the hub's round trips would hide the difference.
    source = str(folder_of(args.model))
    print("| | the other | marked pages | copied pages | hashes |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as home:
        checkouts = [(args.other, 0), (own, 0), (own, 1), (own, 2)]
        contestants = [Contestant(*checkout, source, home) for checkout in checkouts]
        try:
            _row("`load` to first token, in a later process (s)", contestants, Contestant.restart, args.loads)
            turn = f"first token of a {_TURN}-token turn on a hit (ms)"
            _row(turn, contestants, lambda contestant: contestant.measure("turn"), args.rounds)
            _row(
                "decode (tokens/s)", contestants, lambda contestant: contestant.measure("reply"), args.rounds
            )
        finally:
            for contestant in contestants:
                contestant.stop()


if __name__ == "__main__":
    main()
