"""The time and the peak memory of loading each format, on a mixture of experts with random codes."""

import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.arguments import MODEL, Parser, count
from benchmarks.machine import figures_of
from benchmarks.tables import print_header, print_row
from kvpass.upstream.transformers_conversions import as_saved
from kvpass.weights.checkpoints.gguf.grid_blocks import GRID_TYPES

# Qwen3-30B-A3B's layers, with the vocabulary of the tokenizer that is at hand.
QWEN = {
    "model_type": "qwen3_moe",
    "vocab_size": 49152,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "moe_intermediate_size": 768,
    "tie_word_embeddings": True,
}
GPT_OSS = {"model_type": "gpt_oss", "vocab_size": 49152, "num_local_experts": 32, "tie_word_embeddings": True}
Quantiser = Callable[[int, int], dict[str, Tensor]]


@functools.cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, 1_000_003, dtype=np.uint8)


def _bytes(*shape: int) -> Tensor:
    return torch.from_numpy(np.resize(_noise(), shape))


def _words(rows: int, columns: int) -> Tensor:
    return _bytes(rows, 4 * columns).view(torch.int32)


def _scales(*shape: int, size: float = 4e-3) -> Tensor:
    return torch.full(shape, size, dtype=torch.float16)


def _gptq(outputs: int, inputs: int) -> dict[str, Tensor]:
    words = {".qweight": _words(inputs // 8, outputs), ".qzeros": _words(inputs // 128, outputs // 8)}
    return words | {".scales": _scales(inputs // 128, outputs), ".g_idx": torch.randperm(inputs).int() // 128}


def _awq(outputs: int, inputs: int) -> dict[str, Tensor]:
    words = {".qweight": _words(inputs, outputs // 8), ".qzeros": _words(inputs // 128, outputs // 8)}
    return words | {".scales": _scales(inputs // 128, outputs)}


def _int4(outputs: int, inputs: int) -> dict[str, Tensor]:
    parts = {".weight_packed": _words(outputs, inputs // 8), ".weight_shape": torch.tensor([outputs, inputs])}
    return parts | {".weight_scale": _scales(outputs, inputs // 128).bfloat16()}


def _fp8(outputs: int, inputs: int) -> dict[str, Tensor]:
    scales = _scales(-(-outputs // 128), -(-inputs // 128), size=2e-4).float()
    return {".weight": (_bytes(outputs, inputs) & 254).view(torch.float8_e4m3fn), ".weight_scale_inv": scales}


def _nvfp4(outputs: int, inputs: int) -> dict[str, Tensor]:
    scales = _scales(outputs, inputs // 16, size=32).to(torch.float8_e4m3fn)
    parts = {".weight_packed": _bytes(outputs, inputs // 2), ".weight_scale": scales}
    return parts | {".weight_global_scale": torch.tensor([4000.0])}


def _floats(*shape: int) -> Tensor:
    return (
        torch.ones(shape).bfloat16() if len(shape) == 1 else _bytes(*shape).view(torch.int8).bfloat16() / 4096
    )


def _compressed(layout: str, **weights: Any) -> dict[str, Any]:
    groups = {"group_0": {"weights": {"num_bits": 4, **weights}}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


LAYOUTS: dict[str, tuple[Quantiser | None, dict[str, Any] | None]] = {
    "mxfp4": (None, {"quant_method": "mxfp4"}),
    "fp8": (_fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "gptq": (_gptq, {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True, "sym": False}),
    "awq": (_awq, {"quant_method": "awq", "group_size": 128}),
    "compressed": (_int4, _compressed("pack-quantized", group_size=128)),
    "nvfp4": (_nvfp4, _compressed("nvfp4-pack-quantized", type="float", group_size=16)),
    "bf16-to-int4": (None, None),
}
GGUF_TYPES = ["MXFP4", "IQ4_XS", *GRID_TYPES, "TQ1_0", "TQ2_0"]


def _skeleton(fields: dict[str, Any], layers: int) -> Any:
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields, num_hidden_layers=layers))


def write_safetensors(folder: Path, name: str, layers: int) -> Path:
    quantise, settings = LAYOUTS[name]
    tensors: dict[str, Tensor] = {}
    skeleton = _skeleton(GPT_OSS if name == "mxfp4" else QWEN, layers)
    for key, like in as_saved(skeleton, dict(skeleton.named_parameters())).items():
        if quantise and key.endswith("_proj.weight"):
            tensors |= {
                key.removesuffix(".weight") + end: part for end, part in quantise(*like.shape).items()
            }
        elif like.dim() == 3:
            shape = len(like), like.shape[2], like.shape[1] // 32
            tensors |= {f"{key}_blocks": _bytes(*shape, 16), f"{key}_scales": 118 + _bytes(*shape) % 2}
        else:
            tensors[key] = _floats(*like.shape)
    skeleton.config.dtype = torch.bfloat16
    if settings:
        skeleton.config.quantization_config = settings
    skeleton.config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return folder


def _blocks(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Random codes and steps, under one small scale."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    blocks = _bytes(*shape[:-1], shape[-1] // weights, size).numpy()
    if name == "MXFP4":
        blocks[..., 0] = 119
    elif name == "IQ1_M":
        blocks[..., -1] &= 15
    else:
        blocks[..., -1 if name.startswith("TQ") else 1] = 2  # the scale's high byte
    return blocks.reshape(*shape[:-1], -1)


def write_gguf(folder: Path, name: str, layers: int) -> Path:
    skeleton, writer = _skeleton(QWEN, layers), gguf.GGUFWriter(path := folder / "model.gguf", "qwen3moe")
    config, names = skeleton.config, gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, layers)
    sizes = {
        "block_count": layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
    }
    for key, size in sizes.items():
        writer.add_uint32(f"qwen3moe.{key}", size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(
        AutoTokenizer.from_pretrained(MODEL).convert_ids_to_tokens(range(config.vocab_size))
    )
    for key, like in skeleton.named_parameters():
        is_pair = key.endswith("gate_up_proj")
        for own in [key.replace("gate_up", part) for part in ("gate", "up")] if is_pair else [key]:
            stored = f"{names.get_name(own.removesuffix('.weight'))}.weight"
            if "norm" in own or own.endswith("gate.weight"):
                writer.add_tensor(stored, _floats(*like.shape).float().numpy())
            else:
                shape = (len(like), like.shape[1] // 2, like.shape[2]) if is_pair else like.shape
                writer.add_tensor(stored, _blocks(name, shape), raw_dtype=gguf.GGMLQuantizationType[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def measure(name: str, layers: int, threads: int) -> None:
    options = {"strict": True, "tokenizer": MODEL} | ({"weights": "int4"} if name == "bf16-to-int4" else {})
    with tempfile.TemporaryDirectory() as temporary:
        folder, home = Path(temporary), Path(temporary, "home")
        source = (write_safetensors if name in LAYOUTS else write_gguf)(folder, name, layers)
        size = sum(path.stat().st_size for path in folder.glob("model.*"))
        figures = figures_of("peak_memory", source, json.dumps(options), threads, KVPASS_HOME=str(home))
        if "weights" in options:
            size = sum(path.stat().st_size for path in home.glob("weights/*"))
    peak = figures["peak"]
    print_row(
        name, f"{size / 1e6:.0f}", f"{peak / 1e6:.0f}", f"{peak / size:.2f}", f"{figures['seconds']:.0f}"
    )


def main() -> None:
    parser = Parser(__doc__, model=None)
    parser.add_choices("--formats", [*LAYOUTS, *GGUF_TYPES], help="those in capitals are GGUF's")
    parser.add_argument("--layers", type=count, default=4)
    args = parser.start()
    print_header("format", "packed MB", "peak MB, beyond imports", "ratio", "seconds")
    for name in args.formats:
        measure(name, args.layers, args.threads)


if __name__ == "__main__":
    main()
