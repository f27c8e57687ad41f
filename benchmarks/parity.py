"""kvpass's answers against unoptimized transformers' on pretrained models: `make parity`."""

from pathlib import Path
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpass
from benchmarks.arguments import Parser, count
from benchmarks.prompts import BUILT_IN, read_prompts
from benchmarks.tables import print_header, print_row

_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]


def main() -> None:
    parser = Parser(__doc__, model=None)
    parser.add_argument("--models", nargs="+", default=_MODELS)
    parser.add_argument(
        "--dtypes", nargs="+", default=["float32", "bfloat16"], choices=["float32", "bfloat16", "float16"]
    )
    parser.add_argument(
        "--prompts", type=Path, help="JSON Lines in Spec-Bench's form, in place of the built-in ones"
    )
    parser.add_argument("--count", type=count, default=20, help="prompts to take, evenly spread")
    parser.add_argument("--tokens", type=count, default=128)
    args = parser.start()
    prompts = read_prompts(args.prompts) if args.prompts else BUILT_IN
    prompts = prompts[:: max(1, len(prompts) // args.count)][: args.count]
    errors = "mean logit error: kvpass, transformers"
    print_header("model", "dtype", "tokens", "identical texts", errors, "verdict")
    verdicts = [
        _compare(source, dtype, prompts, args.tokens) for source in args.models for dtype in args.dtypes
    ]
    raise SystemExit(0 if all(verdicts) else 1)


def _compare(source: str, dtype: str, prompts: list[str], tokens: int) -> kvpass.Verdict:
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=getattr(torch, dtype))
    model.generation_config.eos_token_id = None  # so that every text has its full length
    room = model.config.max_position_embeddings - tokens - 8  # decoding and encoding again may add a few
    prompts = [tokenizer.decode(tokenizer(p, truncation=True, max_length=room)["input_ids"]) for p in prompts]
    verdict = kvpass.verify(kvpass.optimize(model, strict=True), tokenizer, prompts, max_new_tokens=tokens)

    rows = verdict.comparisons
    errors = ""
    if dtype != "float32":
        errors = f"{fmean(row.error for row in rows):.4f}, {fmean(row.baseline_error for row in rows):.4f}"
    identical = f"{sum(row.difference is None for row in rows)} of {len(rows)}"
    tokens = sum(row.new_tokens for row in rows)
    print_row(source, dtype, tokens, identical, errors, "ok" if verdict else "FAILED")
    if not verdict or (dtype == "float32" and any(row.difference for row in rows)):
        print(verdict)
    return verdict


if __name__ == "__main__":
    main()
