"""Run as a process of its own: the time from `optimize` to the first token, and the memory after a reply."""

import json
import sys
import time

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING

import kvpass
from kvpass.kernels.step import BLOCK_SIZE, blocks_for


def measure(source: str, threads: int) -> dict[str, float]:
    torch.set_num_threads(threads)
    inputs = AutoTokenizer.from_pretrained(source)("A compiler is a program that", return_tensors="pt")
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(AutoConfig.from_pretrained(source))]  # the last import
    before = psutil.Process().memory_info().rss
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    assert isinstance(model, model_class)

    start = time.perf_counter()
    kvpass.optimize(model, strict=True).generate(**inputs, max_new_tokens=1)
    seconds = time.perf_counter() - start

    length = model.generate(**inputs, min_new_tokens=200, max_new_tokens=200).shape[1]
    kv = blocks_for(length) * BLOCK_SIZE * kvpass.report(model).kv_bytes_per_token
    weights = sum(parameter.nbytes for parameter in model.parameters())
    return {"seconds": seconds, "memory": (psutil.Process().memory_info().rss - before - kv) / weights}


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
