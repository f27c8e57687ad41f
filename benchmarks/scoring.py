"""Scores four continuations of each context, as multiple-choice tasks do: `make bench-scoring`."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpass
from benchmarks.arguments import DTYPES, Parser, count
from benchmarks.prompts import read_text
from benchmarks.tables import print_header, print_row

_CHOICES, _CONTEXT, _CONTINUATION = 4, 400, 8


def _questions(ids: list[int], contexts: int) -> Iterator[Tensor]:
    """Each is [choices, tokens]."""
    size = _CONTEXT + _CHOICES * _CONTINUATION
    if len(ids) < contexts * size:
        raise SystemExit(f"The text has {len(ids)} tokens, and needs {contexts * size}. Lower --contexts.")
    for part in torch.tensor(ids[: contexts * size]).split(size):
        yield torch.cat([part[:_CONTEXT].expand(_CHOICES, -1), part[_CONTEXT:].view(_CHOICES, -1)], 1)


def _timed(model: Any, rows: Tensor, batch: int) -> tuple[float, list[Tensor]]:
    """It asks for all logits, as lm-eval does."""
    started = time.perf_counter()
    logits = [model(part).logits for part in rows.split(batch)]
    return time.perf_counter() - started, [row for part in logits for row in part]


@torch.no_grad()
def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--peer-dtype", choices=DTYPES, help="of transformers, if it is faster in another")
    parser.add_argument("--contexts", type=count, default=50)
    parser.add_argument("--no-peers", action="store_true", help="leave out transformers")
    parser.add_argument("--text", type=Path)
    args = parser.start()

    def loaded(dtype: str = args.dtype, **options: Any) -> Any:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPES[dtype])
        return kvpass.optimize(model, **options) if options else model

    ways = {
        "kvpass, each row whole": (loaded(strict=True, reuse="off"), _CHOICES),
        "kvpass, a call for each row": (loaded(strict=True), 1),
        "kvpass, a call for each context": (loaded(strict=True), _CHOICES),
    }
    if not args.no_peers:
        ways["transformers"] = loaded(args.peer_dtype or args.dtype), _CHOICES
    ids = AutoTokenizer.from_pretrained(args.model)(read_text(args.text), verbose=False)["input_ids"]
    seconds, same = dict.fromkeys(ways, 0.0), dict.fromkeys(ways, 0)
    for rows in _questions(ids, args.contexts):
        whole = None
        for name, (model, batch) in ways.items():
            taken, logits = _timed(model, rows, batch)
            whole = whole or logits
            seconds[name] += taken
            same[name] += sum(map(torch.equal, logits, whole))
    print_header("scored by", "seconds", "times as fast as the first", "rows with its bits")
    for name, taken in seconds.items():
        print_row(name, f"{taken:.1f}", f"{next(iter(seconds.values())) / taken:.2f}", same[name])


if __name__ == "__main__":
    main()
