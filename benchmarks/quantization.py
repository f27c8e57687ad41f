"""Size, speed and quality of quantised weights, against llama.cpp: `make bench-quantization`."""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

import kvpass
from benchmarks.arguments import Parser, count
from benchmarks.contestants import Generate
from benchmarks.llama_cpp import LlamaCpp, Perplexity, gguf_file
from benchmarks.machine import Ceilings, figures_of
from benchmarks.prompts import REFERENCE, read_text
from benchmarks.tables import median_ratio, print_header, print_row
from kvpass import quantizing
from kvpass.quality.metrics import Metrics
from kvpass.runtime.scoring import score
from kvpass.weights.awq import search

_WINDOW = 512
_PEERS = {"int8": "q8_0", "int4": "q4_0"}


class Bench:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        text = read_text(args.text)[: 16 * _WINDOW * max(2, args.windows)]
        (folder / "text").write_text(text, encoding="utf-8")
        ids = self.tokenizer(text, verbose=False)["input_ids"]
        if len(ids) < (needed := args.windows * _WINDOW):
            raise SystemExit(f"The text has {len(ids)} tokens, but {needed} are needed. Lower --windows.")
        self.windows = torch.tensor(ids[:needed]).view(-1, _WINDOW)
        self.full = self.contestant("bf16", args.model, dtype=torch.bfloat16)
        self.truth = None if args.only_speed else self.logits(self.full)
        self.theirs = Perplexity(args.model, folder, args.windows, args.threads)

    def contestant(self, name: str, source: Any, **options: Any) -> Generate:
        model, _ = kvpass.load(source, strict=True, speculate="off", keep_packed=False, **options)
        return Generate(f"kvpass {name}", model)

    def logits(self, contestant: Generate) -> Tensor:
        """For the second half of each window, as llama-perplexity takes them."""
        engine = contestant.model.generate.current_engine()
        return torch.cat([score(engine, window[:-1].tolist())[_WINDOW // 2 :] for window in self.windows])

    def quality(self, contestant: Generate) -> dict[str, Any] | None:
        if self.args.only_speed:
            return None
        logits = self.truth if contestant is self.full else self.logits(contestant)
        return Metrics.of(logits, self.truth, self.windows[:, _WINDOW // 2 + 1 :].flatten()).summary()

    def compare(self, ours: Generate, file_type: str | None, with_full: bool = False) -> None:
        """Prints a row for each side, and the ratios between them."""
        args, size = self.args, kvpass.report(ours.model).weight_bytes
        peers: list[Any] = [LlamaCpp(args.model, file_type, args.threads)] if file_type else []
        rows = {ours.name: (size, self.quality(ours))}
        if file_type:
            rows[peers[0].name] = (
                peers[0].weight_bytes,
                None if args.only_speed else self.theirs.of(file_type),
            )
        if with_full:
            peers.append(self.full)
            rows[self.full.name] = kvpass.report(self.full.model).weight_bytes, self.quality(self.full)
        decode, prefill, shares = defaultdict(list), defaultdict(list), []
        for number in range(args.rounds):
            ours.interlude = (machine := Ceilings(args.threads)).sample_reads
            for rates, test, tokens in ((decode, "decode", args.decode), (prefill, "prefill", args.prefill)):
                for contestant in [ours, *peers][:: -1 if number % 2 else 1]:
                    rates[contestant.name].append(getattr(contestant, test)(tokens))
            shares.append(decode[ours.name][-1] * size / 1e9 / machine.read_gb_s)

        for name, (nbytes, quality) in rows.items():
            cells = [f"{nbytes / 1e6:.0f}"]
            cells += [f"{quality['divergence']:.4f}", f"{quality['perplexity']:.3f}"] if quality else ["", ""]
            for rates in (decode, prefill):
                ratio = f" (the first is {median_ratio(rates[ours.name], rates[name]):.2f}x)"
                cells.append(f"{median(rates[name]):.1f}" + ratio * (name != ours.name))
            print_row(name, *cells, f"{median(shares):.0%}" * (name == ours.name))

    def weights(self) -> None:
        for weights, file_type in _PEERS.items():
            ours = self.contestant(weights, self.args.model, weights=weights, dtype=torch.bfloat16)
            self.compare(ours, file_type, with_full=weights == "int8")

    def gguf(self) -> None:
        for file_type in self.args.types:
            path = gguf_file(self.args.model, file_type.lower())
            self.compare(self.contestant(f"on {file_type.upper()}", path), file_type.lower())

    def awq(self) -> None:
        # The end of Python's language reference, which the windows do not reach.
        arguments = self.full.model, self.tokenizer, REFERENCE[-100_000:]
        self.compare(self.contestant("AWQ", kvpass.quantize(*arguments, self.folder / "awq")), None)
        with (
            mock.patch.object(quantizing, "folds_of", return_value=[]),
            mock.patch.object(search, "_CLIPS", [1.0]),
        ):
            plain = kvpass.quantize(*arguments, self.folder / "nearest", max_tokens=1)
        self.compare(self.contestant("round to nearest", plain), None)

    def memory(self) -> None:
        q4_0 = gguf_file(self.args.model, "q4_0")
        for name, source, options in (("int4", self.args.model, {"weights": "int4"}), ("Q4_0", q4_0, {})):
            home = self.folder / name
            command = "peak_memory", source, json.dumps(options), self.args.threads
            first, later = (figures_of(*command, KVPASS_HOME=str(home)) for _ in range(2))
            packed = sum(path.stat().st_size for path in home.glob("weights/*"))
            share = (first["peak"] - first["one_tensor"]) / packed
            print(
                f"load, {name}: {first['seconds']:.1f} s at first and {later['seconds']:.1f} s later; peak "
                f"{first['peak'] / 1e6:.0f} MB, or beyond one tensor {share:.2f}x the packed size.",
                flush=True,
            )


def main() -> None:
    parser = Parser(__doc__, rounds=3)
    parser.add_choices("--parts", ["weights", "gguf", "awq", "memory"])
    parser.add_avx2()
    parser.add_argument("--only-speed", action="store_true", help="leave out KL and perplexity")
    parser.add_argument("--types", nargs="+", default=["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL"])
    parser.add_argument("--text", type=Path, help="a text file, in place of Python's language reference")
    parser.add_argument("--windows", type=count, default=8, help=f"of {_WINDOW} tokens, from the start")
    parser.add_argument("--prefill", type=count, default=512, help="tokens in the prompt")
    parser.add_argument("--decode", type=count, default=64, help="tokens to generate")
    args = parser.start()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        speeds = "decode", f"prefill {args.prefill}", "of read bandwidth"
        print_header("weights", "MB", "KL", "perplexity", *speeds)
        for part in args.parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
