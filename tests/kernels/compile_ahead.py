"""Compiles every Triton kernel for a GPU that need not be there: `compile_ahead.py CAPABILITY SHARED_BYTES`.
Further arguments choose among the families in ahead/.

It prints a line of JSON for each. The arguments are those of real steps, so Triton specialises as it would.
"""

import importlib
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from ahead import ROWS, rows
from triton.backends.compiler import GPUTarget

from kvpass.kernels.ops import Op
from kvpass.kernels.packed import PackedMatrix
from kvpass.kernels.program import Columns, Pool
from kvpass.kernels.step import Step, Visit, blocks_for
from kvpass.kernels.triton.digest import digest
from kvpass.kernels.triton.program import TritonProgram
from kvpass.kernels.triton.target import Target


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device, self.get_current_stream = lambda: 0, lambda device: 0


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
    step.visits = [[Visit(row, 0, 0) for row in range(tokens)]]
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


def main(capability, shared_bytes, families):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    target, seen = Target(capability, shared_bytes, capability >= 90), set()
    for op, width, arguments in (
        case for name in families for case in importlib.import_module(f"ahead.{name}").cases()
    ):
        for tokens in (1, ROWS):
            for kernel in compiled_kernels(target, op, width, arguments, tokens):
                if kernel.hash not in seen:
                    seen.add(kernel.hash)
                    print(json.dumps({"op": op, "tokens": tokens} | facts_of(kernel)), flush=True)
    for size in (4096, 4098):
        launch = digest(torch.zeros(1, dtype=torch.int64), torch.zeros(size, dtype=torch.uint8))
        print(json.dumps({"op": "digest"} | facts_of(launch.run(target, only_compile=True))))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]), sys.argv[3:] or ["products", "rowwise", "attention", "recurrent"])
