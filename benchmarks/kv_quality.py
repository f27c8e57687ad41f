"""What quantised KV costs in KL divergence and perplexity, against 16-bit KV: `make kv-quality`."""

import argparse
import math
import pydoc_data.topics
from pathlib import Path
from statistics import fmean

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpass
from benchmarks.prompts import read_text
from kvpass.kernels.sealed import BITS
from kvpass.runtime.texts import score

_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=_MODELS)
    parser.add_argument("--text", type=Path, help="a text file, in place of Python's language reference")
    parser.add_argument("--windows", type=int, default=8, help="taken one after another from the start")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a window")
    parser.add_argument("--formats", nargs="+", choices=BITS, default=list(BITS))
    args = parser.parse_args()
    if args.windows < 1 or args.length < 2:
        parser.error("there must be at least one window of two tokens")
    text = read_text(args.text) if args.text else "\n".join(pydoc_data.topics.topics.values())
    transformers.logging.disable_progress_bar()

    print(
        "| model | kv | KL: mean, worst window | perplexity | against 16-bit | bytes a token | smaller by |"
    )
    print("|---" * 7 + "|")
    for source in args.models:
        ids = AutoTokenizer.from_pretrained(source)(text, verbose=False)["input_ids"]
        if len(ids) < (needed := args.windows * args.length):
            raise SystemExit(f"The text has {len(ids)} tokens, but {needed} are needed. Lower --windows.")
        _compare(source, torch.tensor(ids[:needed]).view(args.windows, -1), [None, *args.formats])


def _compare(source: str, windows: Tensor, formats: list[str | None]) -> None:
    models = {
        kv: kvpass.optimize(
            AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16), kv=kv, reuse="off"
        )
        for kv in formats
    }
    engines = {kv: model.generate.current_engine() for kv, model in models.items()}
    divergences, losses = ({kv: [] for kv in formats} for _ in range(2))
    for window in windows:
        logs = {kv: score(engine, window[:-1].tolist()).log_softmax(-1) for kv, engine in engines.items()}
        for kv, log in logs.items():
            divergences[kv].append(float((logs[None].exp() * (logs[None] - log)).sum(-1).mean()))
            losses[kv].append(-float(log.take_along_dim(window[1:, None], -1).mean()))

    sizes = {kv: kvpass.report(model).kv_bytes_per_token for kv, model in models.items()}
    for kv in formats:
        perplexity, change = math.exp(fmean(losses[kv])), math.expm1(fmean(losses[kv]) - fmean(losses[None]))
        divergence = f"{fmean(divergences[kv]):.5f}, {max(divergences[kv]):.5f}"
        cells = source, kv or "16-bit", divergence, f"{perplexity:.3f}", f"{change:+.2%}", sizes[kv]
        print(f"| {' | '.join(map(str, cells))} | {sizes[None] / sizes[kv]:.3f}x |", flush=True)


if __name__ == "__main__":
    main()
