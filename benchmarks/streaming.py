"""Streamed weights against resident ones, the disk, and accelerate's offload: `make bench-streaming`."""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpass
from benchmarks.arguments import Parser
from benchmarks.disk import BareReader, forget_cached_pages, slowed_to
from benchmarks.machine import WORK, figures_of, folder_of
from benchmarks.prompts import REFERENCE
from benchmarks.tables import median_ratio, print_header, print_row
from benchmarks.tasks import OPEN_CHAT, code_edits
from kvpass.reporting import Call
from kvpass.system import home


def main() -> None:
    parser = Parser(__doc__, "HuggingFaceTB/SmolLM2-1.7B-Instruct", rounds=5)
    parser.add_argument("--awq", type=Path, help="its AWQ checkpoint, which is made if it is not there")
    parser.add_argument("--share", type=float, default=1 / 3, help="of the weights, as the budget")
    parser.add_argument("--slow-disk", type=float, default=1, help="GB/s of a simulated slower disk")
    parser.add_choices("--parts", ["memory", "steps", "offload", "drafts"])
    args = parser.start()
    if args.slow_disk <= 0 or not 0 < args.share < 1:
        parser.error("the speed must be above 0, and the share between 0 and 1")
    WORK.mkdir(parents=True, exist_ok=True)
    bench = Bench(args)
    print(f"As AWQ. The budget is {bench.budget >> 20} MiB.")
    print(kvpass.report(bench.streamed))
    for part in args.parts:
        getattr(bench, part)()


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.original = folder_of(args.model)
        self.tokenizer = AutoTokenizer.from_pretrained(args.model)
        self.awq = args.awq or WORK / f"{Path(args.model).name}-awq"
        if not self.awq.exists():
            whole = AutoModelForCausalLM.from_pretrained(args.model)
            kvpass.quantize(whole, self.tokenizer, REFERENCE[-100_000:], self.awq, max_tokens=4096)
        self.resident, _ = kvpass.load(self.awq, strict=True, speculate="off", reuse="off")
        self.budget = int(args.share * kvpass.report(self.resident).weight_bytes)
        self.streamed = self.load(speculate="off", reuse="off")
        self.text = self.tokenizer(REFERENCE[:40_000], return_tensors="pt", verbose=False)["input_ids"]

    def load(self, **options: Any) -> Any:
        return kvpass.load(self.awq, strict=True, weight_memory=self.budget, **options)[0]

    def memory(self) -> None:
        print_header("peak beyond imports, MiB", "load", "load and generate", "KV", "of budget and KV")
        command = "peak_memory", self.awq, json.dumps({"weight_memory": self.budget}), self.args.threads
        for tokens in (16, 2048):
            with tempfile.TemporaryDirectory(dir=WORK) as home:
                for name in ("first", "later"):
                    own = figures_of(*command, tokens, KVPASS_HOME=home)
                    sizes = " | ".join(str(own[field] >> 20) for field in ("peak", "peak_in_use", "kv"))
                    ratio = own["peak_in_use"] / (self.budget + own["kv"])
                    print(f"| {name} process, prompt of {tokens} | {sizes} | {ratio:.2f}x |")

    def steps(self) -> None:
        print_header("a step, ms", "read", "compute", "streamed", "of the larger", "both at once", "logits")
        for rows, tokens in ((1, 1), (8, 1), (1, 256)):
            self._time_steps(rows, tokens)
        with slowed_to(self.args.slow_disk):
            for rows in (1, 8, 32):
                self._time_steps(rows, 1, f", disk slowed to {self.args.slow_disk:g} GB/s")

    def _time_steps(self, rows: int, tokens: int, note: str = "") -> None:
        """Also of the bare read beside the resident model, where neither waits for the other."""
        ids, new = self.text[0, : rows * tokens].view(rows, -1), 9 if tokens == 1 else 1
        size = kvpass.report(self.streamed).streamed_bytes
        reader = BareReader(max(self.awq.iterdir(), key=lambda path: path.stat().st_size))
        times, same = defaultdict(list), True
        for _ in range(self.args.rounds):
            forget_cached_pages(self.awq, home.folder("weights"))
            times["read"].append(reader.seconds_for(3 * size) / 3)
            logits = []
            for name, model in (("compute", self.resident), ("streamed", self.streamed)):
                _generate(model, ids[:1, :1], 1)  # the resident model's weights are mapped
                output = _generate(model, ids, new, return_dict_in_generate=True, output_logits=True)
                last = kvpass.report(model).last
                times[name].append(rows / last.tokens_per_s if tokens == 1 else last.ttft_s)
                logits.append(torch.stack(output.logits))
            same &= torch.equal(*logits)
            with ThreadPoolExecutor(1) as beside:
                began = time.perf_counter()
                beside.submit(reader.seconds_for, new * size)
                _generate(self.resident, ids, new)
            times["both"].append((time.perf_counter() - began) / new)
        ratio = median(
            ours / max(read, compute) for read, compute, ours, _ in zip(*times.values(), strict=True)
        )
        read, compute, ours, both = (f"{1000 * median(of_rounds):.0f}" for of_rounds in times.values())
        name = f"decode, batch of {rows}" if tokens == 1 else f"prefill of {tokens}"
        bits = "the same bits" if same else "DIFFER"
        print(f"| {name}{note} | {read} | {compute} | {ours} | {ratio:.2f}x | {both} | {bits} |", flush=True)

    def offload(self) -> None:
        """On a new chat prompt each round. accelerate's rate is the same for any text."""
        ids, rates, default = self.text[:, :4], defaultdict(list), self.load()
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            peer = AutoModelForCausalLM.from_pretrained(
                self.original, device_map="auto", max_memory={"cpu": self.budget}, offload_folder=folder
            )
            for prompt in OPEN_CHAT[-self.args.rounds :]:
                rates["kvpass"].append(self._chat(default, prompt, 96).tokens_per_s)
                rates["kvpass without drafts"].append(self._chat(self.streamed, prompt, 16).tokens_per_s)
                rates["accelerate"].append(_rate(peer, ids, self.original, Path(folder)))
                _generate(peer, ids, 1)
                rates["accelerate, all weights in the page cache"].append(_rate(peer, ids))
        print_header("decode", "tokens/s", "against accelerate")
        for name, own in rates.items():
            print_row(name, f"{median(own):.2f}", f"{median_ratio(own, rates['accelerate']):.1f}x")

    def drafts(self) -> None:
        print_header("with drafts", "weights", "nodes a tree", "tokens a step", "tokens/s")
        models = {"resident": kvpass.load(self.awq, strict=True)[0], "streamed": self.load()}
        for task, prompts in (("open chat", OPEN_CHAT[:3]), ("code edits", code_edits()[:3])):
            for name, model in models.items():
                backend = model.generate.current_engine().decoder.backend
                with mock.patch.object(backend, "run", wraps=backend.run) as run:
                    calls = [self._chat(model, prompt, 128) for prompt in prompts]
                steps, tokens = sum(call.steps for call in calls), sum(call.new_tokens - 1 for call in calls)
                nodes = (sum(len(call.args[0].wanted) for call in run.call_args_list) - len(calls)) / steps
                rate = tokens / sum((call.new_tokens - 1) / call.tokens_per_s for call in calls)
                print(f"| {task} | {name} | {nodes:.1f} | {tokens / steps:.2f} | {rate:.1f} |")

    def _chat(self, model: Any, prompt: str, new: int) -> Call:
        chat = [{"role": "user", "content": prompt}]
        inputs = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        model.generate(**inputs, max_new_tokens=new, do_sample=False)
        return kvpass.report(model).last


def _generate(model: Any, ids: torch.Tensor, new: int, **settings: Any) -> Any:
    settings |= {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None}
    return model.generate(ids, max_new_tokens=new, **settings)


def _rate(model: Any, ids: torch.Tensor, *kept_out_of_cache: Path) -> float:
    """Tokens a second after the first. The time to empty the page cache is not counted."""
    steps, since = [], [time.perf_counter()]

    def between_steps(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        steps.append(time.perf_counter() - since[0])
        forget_cached_pages(*kept_out_of_cache)
        since[0] = time.perf_counter()
        return scores

    _generate(model, ids, 4, logits_processor=[between_steps])
    return 1 / median(steps[1:])


if __name__ == "__main__":
    main()
