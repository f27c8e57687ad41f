"""Run as a process of its own: the first token after a history that may be on disk."""

import json
import random
import sys
import time

import torch
from transformers import AutoModelForCausalLM

import kvpass


def measure(source: str, threads: int, folder: str, history: int, new: int) -> dict[str, float]:
    torch.set_num_threads(threads)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    tokens = range(model.config.vocab_size)
    ids = torch.tensor([random.Random(0).choices(tokens, k=history) + random.choices(tokens, k=new)])
    start = time.perf_counter()
    kvpass.optimize(model, strict=True, cache_dir=folder)
    optimized = time.perf_counter()
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1)
    seconds = time.perf_counter() - optimized
    from_disk = kvpass.report(model).last.reuse[0].disk_tokens
    return {"optimize": optimized - start, "seconds": seconds, "from_disk": from_disk}


if __name__ == "__main__":
    source, threads, folder, history, new = sys.argv[1:]
    print(json.dumps(measure(source, int(threads), folder, int(history), int(new))))
