"""Takes kernels through Triton's compiler and launcher, to the stand-in driver. It prints what ran, as JSON.

    python tests/kernels/stand_in CAPABILITY SUBJECT...

A subject is a family in cases/, or a model of models.py, as NAME[:DTYPE[:PACKING]].
"""

import importlib
import json
import sys

import torch
from cases import ROWS, rows
from gpu import AbsentGpu
from models import MODELS, unfilled

from kvpass.compiler.capture.recording import record
from kvpass.compiler.compile import _make_plan
from kvpass.kernels.faults import Faults
from kvpass.kernels.ops import Op, Product
from kvpass.kernels.packed import PackedMatrix
from kvpass.kernels.program import Columns, Pool
from kvpass.kernels.sealed import BITS
from kvpass.kernels.step import Step, Visit, blocks_for
from kvpass.kernels.triton.digest import launches_for
from kvpass.kernels.triton.program import TritonProgram
from kvpass.kernels.triton.target import target_of
from kvpass.kernels.triton.verdicts import retrying
from kvpass.runtime.cache.sealed_plan import with_sealed_blocks
from kvpass.runtime.decoder import Decoder
from kvpass.weights.model_tensors import named_tensors
from kvpass.weights.rounding import FORMATS

CPU, LENGTH = torch.device("cpu"), 1024


def step_of(tokens, groups=1):
    tables, positions = [[0] * blocks_for(LENGTH)] * groups, [*range(LENGTH - tokens, LENGTH)]
    visits = [[Visit(row, 0, 0) for row in range(tokens)]]
    return Step(
        [0] * tokens, positions, [tokens], tables, [*range(tokens)], tables, visits=visits, logs=[-1] * tokens
    )


def run_op(op, width, arguments):
    program, bound = TritonProgram(CPU, True, Faults()), []

    def operand(value):
        program.bind(var := len(bound), value)
        bound.append(value)
        return Pool(var, value.shape[1:]) if len(value.shape) > 2 else Columns(var, 0, value.shape[-1])

    out = operand(rows(width)) if width else None
    program.add(Op.by_name[op](**arguments).map(torch.Tensor | PackedMatrix, operand), out)
    for tokens in (1, 1, ROWS):
        program.run(0, 1, step_of(tokens))


def run_model(name, dtype="bfloat16", packing=None):
    model = unfilled(name, dtype)
    plan, _ = _make_plan(record(model))
    with torch.inference_mode():
        plan = with_sealed_blocks(plan, BITS[packing]) if packing else plan
        decoder = Decoder(plan, named_tensors(model), "triton", CPU, 1 << 30)
        for var in (var for op in decoder.backend.plan.ops(Product) for var in op.weights if packing):
            form, shape = FORMATS[packing][0], tuple(decoder.backend.bound(var).shape)
            decoder.backend.bind(
                var, PackedMatrix(torch.empty(form.nbytes(*shape), dtype=torch.uint8), form, shape)
            )
        assert not decoder.backend.ops_left_to_torch
        for tokens in (512, 1, 1, 4, 16, 32, 64, 128, 256):
            decoder(step_of(tokens, len(decoder.kv.windows)))


def main(capability, subjects):
    gpu, ops = AbsentGpu(capability), set()
    for subject in subjects:
        if subject.split(":")[0] in MODELS:
            run_model(*subject.split(":"))
            continue
        for case in importlib.import_module(f"cases.{subject}").cases():
            run_op(*case)
            ops.add(case[0])
    untried = [gpu.kernels[key]["kernel"] for key in gpu.kernels.keys() - gpu.tried]
    runs = [torch.zeros(size, dtype=torch.uint8) for size in (4096, 4098)]
    for launch in launches_for(torch.zeros(2, dtype=torch.int64), runs):
        launch.run(target_of(CPU, False))
    counts = {"launches": len(gpu.driver.launches), "replays": gpu.driver.replays}
    facts = {"ops": sorted(ops), "untried": untried, "errors": gpu.driver.errors, **counts}
    print(json.dumps(facts | {"kernels": list(gpu.kernels.values())}))


with retrying():
    main(int(sys.argv[1]), sys.argv[2:])
