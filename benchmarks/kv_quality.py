"""What quantised KV costs in KL divergence and perplexity, against 16-bit KV: `make kv-quality`."""

import math
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpass
from benchmarks.arguments import MODEL, Parser, count
from benchmarks.prompts import read_text
from benchmarks.tables import print_header, print_row
from kvpass.kernels.sealed import BITS
from kvpass.runtime.scoring import score

_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", MODEL]


def main() -> None:
    parser = Parser(__doc__, model=None)
    parser.add_argument("--models", nargs="+", default=_MODELS)
    parser.add_argument("--text", type=Path, help="a text file, in place of Python's language reference")
    parser.add_argument("--windows", type=count, default=8, help="taken one after another from the start")
    parser.add_argument("--length", type=count, default=2048, help="tokens in a window")
    parser.add_choices("--formats", BITS)
    args = parser.start()
    if args.length < 2:
        parser.error("a window must have at least two tokens")
    text = read_text(args.text)
    quality = "KL: mean, worst window", "perplexity", "against 16-bit"
    print_header("model", "kv", *quality, "bytes a token", "smaller by")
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
        print_row(*cells, f"{sizes[None] / sizes[kv]:.3f}x")


if __name__ == "__main__":
    main()
