"""Streamed weights against resident ones, the disk, and accelerate's offload: `make bench-streaming`."""

import argparse
import json
import mmap
import os
import pydoc_data.topics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvpass
from benchmarks.machine import WORK, describe_cpu, output_of
from benchmarks.tasks import OPEN_CHAT, code_edits
from kvpass import home

_REFERENCE = "\n".join(pydoc_data.topics.topics.values())
_READ = 4 << 20


def main() -> None:
    parts = ["memory", "steps", "offload", "drafts"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--awq", type=Path, help="its AWQ checkpoint, which is made if it is not there")
    parser.add_argument("--share", type=float, default=1 / 3, help="of the weights, as the budget")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.rounds < 1 or not 0 < args.share < 1:
        parser.error("rounds must be at least 1, and the share between 0 and 1")
    transformers.logging.disable_progress_bar()
    WORK.mkdir(parents=True, exist_ok=True)
    bench = Bench(args)
    print(f"{args.model} as AWQ, {torch.get_num_threads()} threads of {describe_cpu()}")
    print(
        f"Medians of {args.rounds} rounds. The budget is {bench.budget >> 20} MiB.\n{kvpass.report(bench.streamed)}"
    )
    for part in args.parts:
        print()
        getattr(bench, part)()


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.original = Path(args.model if Path(args.model).is_dir() else _downloaded(args.model))
        self.tokenizer = AutoTokenizer.from_pretrained(args.model)
        self.awq = args.awq or WORK / f"{Path(args.model).name}-awq"
        if not self.awq.exists():
            whole = AutoModelForCausalLM.from_pretrained(args.model)
            kvpass.quantize(whole, self.tokenizer, _REFERENCE[-100_000:], self.awq, max_tokens=4096)
        self.resident, _ = kvpass.load(self.awq, strict=True, speculate="off", reuse="off")
        self.budget = int(args.share * kvpass.report(self.resident).weight_bytes)
        self.streamed = self.load(speculate="off", reuse="off")
        self.text = self.tokenizer(_REFERENCE[:40_000], return_tensors="pt", verbose=False)["input_ids"]

    def load(self, **options: Any) -> Any:
        return kvpass.load(self.awq, strict=True, weight_memory=self.budget, **options)[0]

    def memory(self) -> None:
        print(
            "| peak beyond imports, MiB | load | load and generate | KV | of budget and KV |"
            + "\n"
            + "|---" * 5
            + "|"
        )
        options = json.dumps({"weight_memory": self.budget})
        command = sys.executable, "-m", "benchmarks.peak_memory", self.awq, options, torch.get_num_threads()
        for tokens in (16, 2048):
            with tempfile.TemporaryDirectory(dir=WORK) as home:
                for name in ("first", "later"):
                    own = json.loads(output_of(*command, tokens, env={"KVPASS_HOME": home}))
                    sizes = " | ".join(str(own[field] >> 20) for field in ("peak", "peak_in_use", "kv"))
                    ratio = own["peak_in_use"] / (self.budget + own["kv"])
                    print(f"| {name} process, prompt of {tokens} | {sizes} | {ratio:.2f}x |")

    def steps(self) -> None:
        print("| a step, ms | read | compute | streamed | of the larger | logits |\n" + "|---" * 6 + "|")
        size = kvpass.report(self.streamed).streamed_bytes
        for rows, tokens in ((1, 1), (8, 1), (16, 1), (1, 512)):
            ids = self.text[0, : rows * max(4, tokens)].view(rows, -1)
            times, same = defaultdict(list), True
            for _ in range(self.args.rounds):
                times["read"].append(self._seconds_to_read(size))
                logits = []
                for name, model in (("compute", self.resident), ("streamed", self.streamed)):
                    _forget_cached_pages(self.awq, home.folder("weights"))
                    new = 17 if tokens == 1 else 1
                    output = _generate(model, ids, new, return_dict_in_generate=True, output_logits=True)
                    last = kvpass.report(model).last
                    times[name].append(rows / last.tokens_per_s if tokens == 1 else last.ttft_s)
                    logits.append(torch.stack(output.logits))
                same &= torch.equal(*logits)
            ratio = median(ours / max(bounds) for *bounds, ours in zip(*times.values(), strict=True))
            figures = " | ".join(f"{1000 * median(of_rounds):.0f}" for of_rounds in times.values())
            name = f"decode, batch of {rows}" if tokens == 1 else f"prefill of {tokens}"
            print(f"| {name} | {figures} | {ratio:.2f}x | {'the same bits' if same else 'DIFFER'} |")

    def offload(self) -> None:
        ids, rates = self.text[:, :4], defaultdict(list)
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            peer = AutoModelForCausalLM.from_pretrained(
                self.original, device_map="auto", max_memory={"cpu": self.budget}, offload_folder=folder
            )
            for _ in range(self.args.rounds):
                _generate(self.streamed, ids, 17)
                rates["kvpass, no drafts"].append(kvpass.report(self.streamed).last.tokens_per_s)
                rates["accelerate"].append(_rate(peer, ids, self.original, Path(folder)))
                _generate(peer, ids, 1)
                rates["accelerate, all weights in the page cache"].append(_rate(peer, ids))
        print("| decode | tokens/s | kvpass is |\n|---|---|---|")
        for name, of_rounds in rates.items():
            ratio = median(a / b for a, b in zip(rates["kvpass, no drafts"], of_rounds, strict=True))
            print(f"| {name} | {median(of_rounds):.2f} | {ratio:.1f}x |")

    def drafts(self) -> None:
        print("| with drafts | weights | nodes a tree | tokens a step | tokens/s |\n" + "|---" * 5 + "|")
        models = {"resident": kvpass.load(self.awq, strict=True)[0], "streamed": self.load()}
        for task, prompts in (("open chat", OPEN_CHAT[:3]), ("code edits", code_edits()[:3])):
            for name, model in models.items():
                decoder, sizes, calls = model.generate.current_engine().decoder, [], []
                run = decoder.backend.run
                decoder.backend.run = lambda step, *rest, run=run, sizes=sizes: (
                    sizes.append(len(step.wanted)),
                    run(step, *rest),
                )
                for prompt in prompts:
                    chat = [{"role": "user", "content": prompt}]
                    ids = self.tokenizer.apply_chat_template(
                        chat, add_generation_prompt=True, return_tensors="pt"
                    )
                    model.generate(**ids, max_new_tokens=128, do_sample=False)
                    calls.append(kvpass.report(model).last)
                del decoder.backend.run
                tokens = sum(call.new_tokens - 1 for call in calls)
                rate = tokens / sum((call.new_tokens - 1) / call.tokens_per_s for call in calls)
                each = tokens / sum(call.steps for call in calls)
                print(f"| {task} | {name} | {sum(sizes) / len(sizes):.1f} | {each:.2f} | {rate:.1f} |")

    def _seconds_to_read(self, size: int) -> float:
        """With nothing else to do, past the page cache, and with as many reads under way as is fastest."""
        file = os.open(
            max(self.awq.iterdir(), key=lambda path: path.stat().st_size), os.O_RDONLY | os.O_DIRECT
        )
        starts = [start % (os.fstat(file).st_size // _READ * _READ) for start in range(0, size, _READ)]

        def read(own: list[int], memory: mmap.mmap) -> None:
            for start in own:
                os.preadv(file, [memory], start)

        seconds = []
        for readers in (2, 4, 8):
            buffers = [_touched_pages(_READ) for _ in range(readers)]
            with ThreadPoolExecutor(readers) as pool:
                began = time.perf_counter()
                list(pool.map(read, [starts[index::readers] for index in range(readers)], buffers))
                seconds.append(time.perf_counter() - began)
        os.close(file)
        return min(seconds)


def _touched_pages(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(bytes(size))
    return memory


def _downloaded(name: str) -> str:
    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model*.safetensors"])


def _generate(model: Any, ids: torch.Tensor, new: int, **settings: Any) -> Any:
    settings |= {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None}
    return model.generate(ids, max_new_tokens=new, **settings)


def _rate(model: Any, ids: torch.Tensor, *kept_out_of_cache: Path) -> float:
    """Tokens a second after the first. The time to empty the page cache is not counted."""
    steps, since = [], [time.perf_counter()]

    def between_steps(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        steps.append(time.perf_counter() - since[0])
        _forget_cached_pages(*kept_out_of_cache)
        since[0] = time.perf_counter()
        return scores

    _generate(model, ids, 4, logits_processor=[between_steps])
    return 1 / median(steps[1:])


def _forget_cached_pages(*folders: Path) -> None:
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    main()
