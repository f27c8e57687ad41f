"""Run as a process of its own: the time from `load` to the first token, and the memory after a reply."""

import json
import sys
import time

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer  # noqa: F401 (imports are not timed)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

import kvpass
from kvpass.kernels.step import BLOCK_SIZE, blocks_for


def measure(source: str, threads: int, weights: str | None) -> dict[str, float]:
    torch.set_num_threads(threads)
    # The last imports, which are lazy.
    load, model_class = kvpass.load, MODEL_FOR_CAUSAL_LM_MAPPING[type(AutoConfig.from_pretrained(source))]
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    model, tokenizer = load(source, weights=weights, dtype=torch.bfloat16, strict=True)
    inputs = tokenizer("A compiler is a program that", return_tensors="pt")
    model.generate(**inputs, max_new_tokens=1)
    seconds = time.perf_counter() - start
    assert isinstance(model, model_class)

    length = model.generate(**inputs, min_new_tokens=200, max_new_tokens=200).shape[1]
    report = kvpass.report(model)
    kv = blocks_for(length) * BLOCK_SIZE * report.kv_bytes_per_token
    return {
        "seconds": seconds,
        "memory": (psutil.Process().memory_info().rss - before - kv) / report.weight_bytes,
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), sys.argv[3] or None)))
