"""What `kvpass doctor` looks at on a GPU. Every kernel stands trial again, whatever is stored."""

import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

import kvpass
from kvpass.api import optimized_generate
from kvpass.cli.finding import Finding
from kvpass.errors import FallbackWarning, KVPassError
from kvpass.system.sizes import format_size

_PROMPT, _REPLY = 330, 3
_STEPS = 4, 16, 32, 64, 128  # tokens in a step: each size has kernels of its own


class Sample(NamedTuple):
    """A small model with random weights."""

    dtype: torch.dtype
    options: dict[str, Any] = {}  # noqa: RUF012
    steps: Sequence[int] = (16,)
    config: dict[str, Any] = {}  # noqa: RUF012


CONFIG = {
    "model_type": "llama",
    "vocab_size": 8448,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
_HYBRID = {
    "model_type": "qwen3_next",
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
SAMPLES = {
    "bf16": Sample(torch.bfloat16, steps=_STEPS),
    "fp32": Sample(torch.float32),
    "fp16, int4 weights and int8 KV": Sample(torch.float16, {"weights": "int4", "kv": "int8"}),
    "experts and recurrent layers": Sample(torch.bfloat16, config=_HYBRID),
}


def describe(device: torch.device) -> str:
    gpu: Any = torch.cuda.get_device_properties(device)
    facts = [gpu.name, format_size(gpu.total_memory), f"{gpu.multi_processor_count} multiprocessors"]
    if torch.version.hip:
        return ", ".join([*facts, f"ROCm {torch.version.hip}"])
    from kvpass.kernels.triton.cuda_graph import driver_version

    major, minor = divmod(driver_version() // 10, 100)
    facts += f"sm_{gpu.major}{gpu.minor}", f"driver for CUDA {major}.{minor}", f"CUDA {torch.version.cuda}"
    if importlib.util.find_spec("triton"):
        facts.append(f"Triton {importlib.import_module('triton').__version__}")
    return ", ".join(facts)


def of_samples(device: torch.device) -> Iterator[Finding]:
    for name, sample in SAMPLES.items():
        yield of_kernels(name, functools.partial(_optimized, sample, device), sample.steps)


def of_kernels(name: str, optimized: Callable[[], PreTrainedModel], steps: Sequence[int] = _STEPS) -> Finding:
    from kvpass.kernels.triton.verdicts import retrying

    try:
        with warnings.catch_warnings(), retrying() as passed:
            warnings.simplefilter("ignore", FallbackWarning)  # the report has them
            if engine := optimized_generate(model := optimized()).current_engine():
                whole, *chunked = (_logits(model, size) for size in (None, *steps))
        if engine is None or engine.decoder.backend.faults.has_any:
            return _failed(name, kvpass.report(model).fallbacks[-1].partition(", so ")[0])
    except KVPassError as error:
        return _failed(name, str(error))
    if others := [str(size) for size, own in zip(steps, chunked, strict=True) if not torch.equal(own, whole)]:
        return _failed(name, f"steps of {', '.join(others)} tokens give other bits than one long step")
    graphs = sum(isinstance(key, tuple) and key[0] == "graph" for key in passed)
    agree = f"{len(passed) - graphs} variants and {graphs} graphs agree with their references"
    return Finding("kernels", "ok", f"{name}: {agree}, and steps of any size give the same bits")


def _failed(name: str, cause: str) -> Finding:
    return Finding("kernels", "failed", f"{name}: {cause}", "Please report this, with all of these lines.")


def _optimized(sample: Sample, device: torch.device) -> PreTrainedModel:
    config = AutoConfig.for_model(**CONFIG | sample.config)
    model = AutoModelForCausalLM.from_config(config, dtype=sample.dtype).eval().to(device)
    return kvpass.optimize(model, backend="triton", speculate="off", **sample.options)


def _logits(model: PreTrainedModel, step: int | None) -> torch.Tensor:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    ids = (torch.arange(_PROMPT, device=model.device)[None] * 37 + 5) % min(vocabulary, 1000)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        min_new_tokens=_REPLY,
        max_new_tokens=_REPLY,
        do_sample=False,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_logits=True,
        use_cache=False,
        prefill_chunk_size=step,
        cache_salt=str(step),
    )
    return torch.cat(output.logits)
