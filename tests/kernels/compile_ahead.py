"""Compiles every Triton kernel for a GPU that need not be there: `compile_ahead.py CAPABILITY SHARED_BYTES`.

It prints a line of JSON for each. The arguments are those of real steps, so Triton specialises as it would.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from kvpass.kernels.ops import Op
from kvpass.kernels.packed import PackedMatrix
from kvpass.kernels.program import Columns, Pool
from kvpass.kernels.sealed import SealedFormat
from kvpass.kernels.step import BLOCK_SIZE, Step, blocks_for
from kvpass.kernels.triton.digest import digest
from kvpass.kernels.triton.program import TritonProgram
from kvpass.kernels.triton.target import Target
from kvpass.weights.checkpoints.gguf.blocks import BLOCK_TYPES
from kvpass.weights.rounding import FORMATS

WIDTH, ROWS = 2048, 512


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device, self.get_current_stream = lambda: 0, lambda device: 0


def rows(width, dtype=torch.float32):
    return torch.empty(ROWS, width, dtype=dtype)


def product(outputs, dtype, form=None, **more):
    def matrix(count):
        if form is None:
            return torch.empty(count, WIDTH, dtype=dtype)
        return PackedMatrix(torch.empty(form.nbytes(count, WIDTH), dtype=torch.uint8), form, (count, WIDTH))

    weights = list(map(matrix, outputs))
    return {"x": rows(WIDTH, dtype), "weights": weights, "round_inputs": dtype != torch.float32, **more}


def attention(size, dtype, bits=0, **scoring):
    pools = {
        "keys": torch.empty(32, 2, size, BLOCK_SIZE, dtype=dtype),
        "values": torch.empty(32, 2, BLOCK_SIZE, size, dtype=dtype),
    }
    rotation = {"cos": rows(size), "sin": rows(size), "first": [*range(size)], "second": [*range(size)]}
    yield "store_kv", 0, {"k": rows(2 * size), "v": rows(2 * size), **pools, **rotation}
    if bits:
        record = SealedFormat(bits, size, size).record_bytes
        pools |= {"sealed": torch.empty(32, 2, record, dtype=torch.uint8), "bits": bits}
        yield "seal_kv", 0, pools
    yield "attend", 8 * size, {"q": rows(8 * size), "scale": 0.1, **pools, **rotation, **scoring}


def cases():
    """Each op, the width of its result, and its arguments."""
    x, bf16, int4 = rows(WIDTH), torch.bfloat16, FORMATS["int4"][0]
    yield "embedding", WIDTH, {"table": rows(WIDTH, bf16), "indices": "token_ids"}
    yield (
        "embedding",
        WIDTH,
        {"table": product([64], bf16, FORMATS["int4"][1])["weights"][0], "indices": "token_ids"},
    )
    yield "select_rows", WIDTH, {"x": x}
    yield "activate", WIDTH, {"x": x, "activation": "gelu"}
    yield "arithmetic", WIDTH, {"x": x, "y": x, "operation": "div"}
    yield "gather", 2, {"sources": [x], "columns": [1, 0]}
    yield "norm", WIDTH, {"x": x, "size": WIDTH, "eps": 1e-5, "centred": True, "weight": x[0], "bias": x[0]}
    yield "linear", 3072, product([2048, 512, 512], bf16, bias=torch.empty(3072), residual=rows(3072))
    yield "gated_linear", 8192, product([8192, 8192], torch.float16, activation="silu")
    yield "linear", 512, product([512], torch.float32)
    yield "gated_linear", 512, product([512, 512], bf16, int4, activation="gelu_tanh")
    yield "linear", 512, product([512], torch.float32, BLOCK_TYPES["Q5_K"].format)
    few = rows(8)
    yield "mix", WIDTH // 8, {"x": x, "shares": few}
    yield "softmax", 128, {"x": rows(128), "size": 128}
    yield "sum_runs", 1, {"x": few, "size": 8}
    yield "top_places", 8, {"x": rows(128), "size": 128, "count": 8}
    yield "take", 8, {"x": rows(128), "places": few, "size": 128}
    for form in (None, int4):
        yield "expert_linear", 512, product([2048], bf16, form, chosen=few, experts=16, gated=True)
    yield from attention(128, bf16, window=1000, softcap=30.0)
    yield from attention(64, bf16, bits=4)
    yield from attention(16, bf16, bits=3)
    yield from attention(32, torch.float32, bias=rows(2048))
    yield from attention(256, torch.float16)


def compiled_kernels(target, op, width, arguments, tokens):
    program, bound = TritonProgram(torch.device("cpu"), True, target), []

    def operand(value):
        program.bind(var := len(bound), value)
        bound.append(value)
        return Pool(var, value.shape[1:]) if len(value.shape) > 2 else Columns(var, 0, value.shape[-1])

    out = operand(rows(width)) if width else None
    program.add(Op.by_name[op](**arguments).map(torch.Tensor | PackedMatrix, operand), out)
    blocks = [*range(blocks_for(1024))]
    step = Step([0] * tokens, [*range(1024 - tokens, 1024)], [tokens], [blocks], [0], [blocks])
    return [launch.run(target, only_compile=True) for launch in program.prepare(0, 1, step).ops[0]]


def machine_code(kernel):
    """Triton's own listing ends after 64 KiB."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)


def facts_of(kernel):
    written = len(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync)", kernel.asm["ptx"]))
    # One that writes to no register is what the assembler leaves of a product that it has dropped.
    kept = written and len(re.findall(r"\bHG?MMA\S* R\d", machine_code(kernel)))
    sizes = {"shared": kernel.metadata.shared, "binary": len(kernel.asm["cubin"])}
    return {"kernel": kernel.name, "products": written, "products_kept": kept, **sizes}


def main(capability, shared_bytes):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    target, seen = Target(capability, shared_bytes, capability >= 90), set()
    for op, width, arguments in cases():
        for tokens in (1, ROWS):
            for kernel in compiled_kernels(target, op, width, arguments, tokens):
                if kernel.hash not in seen:
                    seen.add(kernel.hash)
                    print(json.dumps({"op": op, "tokens": tokens} | facts_of(kernel)), flush=True)
    for size in (4096, 4098):
        launch = digest(torch.zeros(1, dtype=torch.int64), torch.zeros(size, dtype=torch.uint8))
        print(json.dumps({"op": "digest"} | facts_of(launch.run(target, only_compile=True))))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
