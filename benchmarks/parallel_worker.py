"""One rank of `benchmarks.parallel`. The first prints the figures, as JSON."""

import json
import os
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401 (lazy imports are imports too)

import kvpass
from benchmarks.peak_memory import memory_status
from benchmarks.prompts import REFERENCE

_DOCUMENTS, _QUESTIONS = 8, 3


def data(source: str) -> dict[str, Any]:
    """A few short answers about each of some documents of 300 to 650 tokens, asked in turn."""
    model, tokenizer = kvpass.load(source, strict=True)
    text = _text(tokenizer)
    documents = [text[700 * index :][: 300 + 50 * index] for index in range(_DOCUMENTS)]
    prompts = [
        documents[index % _DOCUMENTS] + text[6000 + 20 * index :][:20]
        for index in range(_DOCUMENTS * _QUESTIONS)
    ]

    def answer(own: list[list[int]]) -> list[list[int]]:
        return [_reply(model, prompt, 2) for prompt in own]

    # So that all ranks start together.
    kvpass.map_prompts(answer, [text[-9 - index :] for index in range(16)])
    began = time.perf_counter()
    tokens = kvpass.map_prompts(answer, prompts)
    return {"prompt tokens/s": sum(map(len, prompts)) / (time.perf_counter() - began), "tokens": tokens}


def tensor(source: str) -> dict[str, Any]:
    imports = memory_status("VmRSS")
    parallel = "tensor" if int(os.environ["WORLD_SIZE"]) > 1 else None
    model, tokenizer = kvpass.load(source, strict=True, speculate="off", parallel=parallel)
    text = _text(tokenizer)
    _reply(model, text[-8:], 2)
    tokens, report = _reply(model, text[:256], 33), kvpass.report(model)
    return {
        "a rank's weights, MiB": report.weight_bytes / 2**20,
        "its peak beyond imports, MiB": (memory_status("VmHWM") - imports) / 2**20,
        "prefill, tokens/s": 256 / report.last.ttft_s,
        "decode, tokens/s": report.last.tokens_per_s,
        "tokens": tokens,
    }


def _text(tokenizer: Any) -> list[int]:
    return tokenizer(REFERENCE[:60_000], verbose=False)["input_ids"]


def _reply(model: Any, prompt: list[int], new: int) -> list[int]:
    ids = torch.tensor([prompt])
    settings = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None}
    return model.generate(ids, max_new_tokens=new, **settings)[0, len(prompt) :].tolist()


if __name__ == "__main__":
    figures = {"data": data, "tensor": tensor}[sys.argv[1]](sys.argv[2])
    if os.environ["RANK"] == "0":
        print(json.dumps(figures))
