"""What it costs to know that a model is unchanged, against another checkout after `make install`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from huggingface_hub import snapshot_download

_TURN, _HISTORY, _NEW, _TURNS, _REPLIES = 30, 512, 12, 9, 5
_FIGURES = {
    "load": "`load` to first token, in a later process (s)",
    "turn": f"first token of a {_TURN}-token turn on a hit (ms)",
    "decode": "decode (tokens/s)",
}


def measure(source: str, skipped_ways: int) -> dict[str, float]:
    """In a process of its own, with whichever kvpass comes first on its path."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer  # noqa: F401 (imports are not timed)
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

    import kvpass

    load, _ = kvpass.load, MODEL_FOR_CAUSAL_LM_MAPPING[type(AutoConfig.from_pretrained(source))]
    if pages := sys.modules.get("kvpass.weights.written_pages"):
        vars(pages)["_WAYS"] = pages._WAYS[skipped_ways:]

    def seconds_for(tokens: list[int], new: int) -> float:
        ids, start = torch.tensor([tokens]), time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=new, max_new_tokens=new)
        return time.perf_counter() - start

    start = time.perf_counter()
    model, _ = load(source, dtype=torch.bfloat16, speculate="off", strict=True)
    seconds_for(list(range(100, 106)), 1)
    figures = {"load": time.perf_counter() - start}
    seconds_for(history := list(range(1000, 1000 + _HISTORY)), 1)
    turns = ([*history, *range(2000 + 100 * i, 2000 + 100 * i + _TURN)] for i in range(_TURNS))
    figures["turn"] = 1000 * median(seconds_for(tokens, 1) for tokens in turns)
    rates = [
        seconds_for(history[:8], _NEW) and kvpass.report(model).last.tokens_per_s for _ in range(_REPLIES)
    ]
    return figures | {"decode": median(rates)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, own = parser.parse_args(), Path(__file__).parents[1]
    # From a folder, as the hub's round trips would hide the difference.
    source = snapshot_download(arguments.model, allow_patterns=["*.json", "model*.safetensors"])
    contestants = {
        "the other": (arguments.other, 0),
        "marked pages": (own, 0),
        "copied pages": (own, 1),
        "hashes": (own, 2),
    }
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in contestants}
    with tempfile.TemporaryDirectory() as home:
        # The first round stores the plans.
        for name in [*contestants] * (1 + arguments.rounds):
            checkout, skipped_ways = contestants[name]
            script = f"import json, runpy; print(json.dumps(runpy.run_path({__file__!r})['measure']"
            command = [
                checkout / ".venv/bin/python",
                "-c",
                f"{script}({source!r}, {skipped_ways})))",
            ]
            environment = os.environ | {"KVPASS_HOME": home, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
            output = subprocess.check_output(command, cwd=checkout, env=environment)
            runs[name].append(json.loads(output))
    print("| |", *(f"{name} |" for name in contestants), "\n|---|---|---|---|---|")
    for figure, label in _FIGURES.items():
        other, *ours = ([run[figure] for run in runs[name][1:]] for name in contestants)
        ratios = (median(a / b for a, b in zip(values, other, strict=True)) for values in ours)
        print(f"| {label} | {median(other):.3g} |", *(f"{ratio:.2f}x |" for ratio in ratios))


if __name__ == "__main__":
    main()
