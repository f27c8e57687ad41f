"""The values that a GGUF file's small tensors had before it was converted, and the dtype that holds them."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from kvpass.weights.checkpoints.gguf.architectures import Architecture
from kvpass.weights.checkpoints.gguf.file import FileTensor, GgufFile
from kvpass.weights.checkpoints.gguf.rope import ROPE_TENSORS
from kvpass.weights.checkpoints.skeleton import DTYPES

# Not vectors, but as small, and in fp32 in every file.
_SMALL = re.compile(r"\.(ffn_gate_inp|ffn_gate_inp_shexp|ssm_(a|d|norm|conv1d\w*)|shortconv\.conv)\b|\.bias$")


def original_values(
    file: GgufFile, architecture: Architecture, config: PreTrainedConfig
) -> dict[str, FileTensor]:
    """Without what the config holds, the layers that predict further tokens, and KV that no layer reads."""
    layers = config.num_hidden_layers
    predicting = range(layers, file.metadata[f"{file.metadata['general.architecture']}.block_count"])
    sharing = range(layers)[layers - getattr(config, "num_kv_shared_layers", 0) :]
    skipped = (
        *(f"blk.{layer}." for layer in predicting),
        *(f"blk.{layer}.attn_{part}" for layer in sharing for part in "kv"),
    )
    tensors = {}
    for name, tensor in file.tensors.items():
        if name in ROPE_TENSORS or name.startswith(skipped):
            continue
        if name.endswith(".ssm_a"):
            tensor = FileTensor(_log_of_decay(name, tensor.values()), tensor.shape, None)
        elif architecture.norm_offset and name.endswith("norm.weight") and ".ssm_norm." not in name:
            tensor = FileTensor(tensor.values().float() - architecture.norm_offset, tensor.shape, None)
        tensors[name] = tensor
    return tensors


def _log_of_decay(name: str, decay: Tensor) -> Tensor:
    """The file has -exp(A_log). If a 16-bit A_log gives that within fp32's rounding, it is the original."""
    if not (decay <= 0).all():
        raise ValueError(f"{name} has numbers that are not negative")
    logs = decay.double().neg().log()
    narrow = (logs.to(dtype).double() for dtype in (torch.bfloat16, torch.float16))
    return next((each for each in narrow if each.allclose(logs, rtol=0, atol=2**-22)), logs).float()


def exact_dtype(tensors: Mapping[str, FileTensor], architecture: Architecture) -> torch.dtype:
    """The narrowest that holds the small tensors exactly. The matrices' own comes first, if they have one."""
    small: list[Tensor] = []
    matrices: list[Tensor] = []
    for name, tensor in tensors.items():
        # transformers keeps a router's correction in fp32 whatever the dtype.
        if tensor.blocks is None and ".exp_probs_b." not in name:
            (small if len(tensor.shape) == 1 or _SMALL.search(name) else matrices).append(tensor.data)
    own = [matrix.dtype for matrix in matrices[:1]]
    usable = (d for d in (*own, *DTYPES) if not (d == torch.float16 and architecture.overflows_fp16))
    exact = (dtype for dtype in usable if all(torch.equal(v.to(dtype).to(v.dtype), v) for v in small))
    return next(exact, torch.float32)
