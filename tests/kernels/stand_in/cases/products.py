from dataclasses import replace

import torch

from cases import WIDTH, rows
from kvpass.kernels.packed import Format, PackedMatrix
from kvpass.weights.checkpoints.float4 import MXFP4
from kvpass.weights.checkpoints.gguf.blocks import BLOCK_TYPES
from kvpass.weights.rounding import FORMATS


def product(outputs, dtype, form=None, **more):
    def matrix(count):
        if form is None:
            return torch.empty(count, WIDTH, dtype=dtype)
        return PackedMatrix(torch.empty(form.nbytes(count, WIDTH), dtype=torch.uint8), form, (count, WIDTH))

    weights = list(map(matrix, outputs))
    return {"x": rows(WIDTH, dtype), "weights": weights, "round_inputs": dtype != torch.float32, **more}


def cases():
    few, bf16, int4 = rows(8), torch.bfloat16, FORMATS["int4"][0]
    yield "embedding", WIDTH, {"table": rows(WIDTH, bf16), "indices": "token_ids"}
    yield (
        "embedding",
        WIDTH,
        {"table": product([64], bf16, FORMATS["int4"][1])["weights"][0], "indices": "token_ids"},
    )
    yield "linear", 3072, product([2048, 512, 512], bf16, bias=torch.empty(3072), residual=rows(3072))
    yield "gated_linear", 8192, product([8192, 8192], torch.float16, activation="silu")
    yield "linear", 512, product([512], torch.float32)
    yield "gated_linear", 512, product([512, 512], bf16, int4, activation="gelu_tanh")
    yield "linear", 512, product([512], torch.float32, BLOCK_TYPES["Q5_K"].format)
    yield "linear", 512, product([512], bf16, BLOCK_TYPES["IQ3_S"].format)
    for form in (
        None,
        int4,
        Format(8, 128, wide=True, float_codes=True),
        replace(MXFP4, reordered=True, orders=32),
    ):
        yield "expert_linear", 512, product([2048], bf16, form, chosen=few, experts=16, gated=True)
