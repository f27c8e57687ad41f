"""Running one op on a variant of the kernels, and random inputs for it."""

import math
from dataclasses import replace

import torch

from kvpass.kernels.cpu.program import CpuProgram
from kvpass.kernels.faults import Faults
from kvpass.kernels.ops import Op
from kvpass.kernels.packed import Format, PackedMatrix, Rounded
from kvpass.kernels.program import Columns, Pool
from kvpass.kernels.sealed import SealedFormat
from kvpass.kernels.selection import make_program
from kvpass.kernels.step import BLOCK_SIZE, Step, blocks_for
from kvpass.weights.checkpoints.float4 import NVFP4
from kvpass.weights.checkpoints.gguf.blocks import BLOCK_TYPES
from kvpass.weights.rounding import FORMATS

import tiny


def plain_step(tokens, wanted=()):
    return Step([0] * tokens, [0] * tokens, [tokens], [[]], list(wanted))


def run(variant, op, width, step, threads=1, on_wanted=False, **arguments):
    """Runs one op natively. Its output lies between NaN margins, which must stay as they are."""
    device = tiny.TRITON_DEVICE if variant == "triton" else torch.device("cpu")
    program = make_program(variant, device, False, Faults()) if variant == "triton" else CpuProgram(variant)
    bound = []

    def operand(value):
        there = (
            replace(value, data=value.data.to(device))
            if isinstance(value, PackedMatrix)
            else value.to(device)
        )
        program.bind(var := len(bound), there)
        bound.append((value, there))
        return Pool(var, value.shape[1:]) if len(value.shape) > 2 else Columns(var, 0, value.shape[-1])

    rows = len(step.wanted if on_wanted else step.token_ids)
    padded = torch.full((rows + 1, width + 20), math.nan)
    out = Columns(operand(padded).var, 3, width) if width else None
    program.add(Op.by_name[op](**arguments).map(torch.Tensor | PackedMatrix, operand), out, on_wanted)
    torch.set_num_threads(threads)
    program.run(0, 1, step)
    torch.set_num_threads(1)
    for value, there in bound if device.type == "cuda" else ():
        value.data.copy_(there.data)
    result = padded[:rows, 3 : 3 + width].clone()
    padded[:rows, 3 : 3 + width] = math.nan
    assert padded.isnan().all()
    return result


def rounds_to_bf16(variant):
    return variant == "amx" or variant.endswith("bf16")


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5)


class Sequences:
    """Random attention inputs for whole sequences, in shuffled blocks of a pool that starts as NaN."""

    def __init__(self, lengths, kv_heads, group, key_size, value_size, dtype, rotary):
        self.width = kv_heads * group * value_size
        counts = [blocks_for(length) for length in lengths]
        self.tables = [part.tolist() for part in torch.randperm(sum(counts)).split(counts)]
        self.sealed_tables = [part.tolist() for part in torch.randperm(sum(counts)).split(counts)]
        self.shapes = (
            (sum(counts), kv_heads, key_size, BLOCK_SIZE),
            (sum(counts), kv_heads, BLOCK_SIZE, value_size),
        )
        self.dtype = dtype
        widths = {"q": kv_heads * group * key_size, "k": kv_heads * key_size, "v": kv_heads * value_size}
        widths |= {"cos": key_size, "sin": key_size} if rotary else {}
        self.inputs = [
            {name: torch.randn(length, width) for name, width in widths.items()} for length in lengths
        ]
        self.order = (
            {"first": list(range(key_size)), "second": torch.randperm(key_size).tolist()} if rotary else {}
        )

    def empty_pool(self, bits=0):
        keys, values = (torch.full(shape, math.nan, dtype=self.dtype) for shape in self.shapes)
        if not bits:
            return {"keys": keys, "values": values}
        record = SealedFormat(bits, keys.shape[2], values.shape[3]).record_bytes
        sealed = torch.full((*keys.shape[:2], record), 255, dtype=torch.uint8)
        return {"keys": keys, "values": values, "sealed": sealed, "bits": bits}

    def part(self, ranges):
        """The step and the inputs for a range of each sequence."""
        positions = [position for part in ranges for position in part]
        step = Step(
            [0] * len(positions), positions, list(map(len, ranges)), self.tables, [], self.sealed_tables
        )
        joined = {
            name: torch.cat(
                [
                    inputs[name][part.start : part.stop]
                    for inputs, part in zip(self.inputs, ranges, strict=True)
                ]
            )
            for name in self.inputs[0]
        }
        return step, joined.pop("q"), {"k": joined.pop("k"), "v": joined.pop("v")}, joined | self.order

    def natively(self, variant, ranges, pool, threads=1, **scoring):
        step, q, kv, rotation = self.part(ranges)
        run(variant, "store_kv", 0, step, threads, **kv, keys=pool["keys"], values=pool["values"], **rotation)
        if "sealed" in pool:
            run(variant, "seal_kv", 0, step, threads, **pool)
        return run(variant, "attend", self.width, step, threads, q=q, **pool, **rotation, **scoring)


OWN_FORMATS = [*FORMATS["int4"], FORMATS["int8"][0]]
WITH_ZERO_POINTS = replace(BLOCK_TYPES["Q4_1"].format, offsets="zero_point", group=128)
_AS_OTHERS = {"IQ1_S", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ4_XS", "TQ1_0", "TQ2_0"}  # to the kernels
PACKED_FORMATS = [
    *OWN_FORMATS,
    *(kind.format for name, kind in BLOCK_TYPES.items() if name not in _AS_OTHERS),
    WITH_ZERO_POINTS,
    NVFP4,
    replace(BLOCK_TYPES["IQ2_XS"].format, reordered=True),
    *(replace(WITH_ZERO_POINTS, bits=bits, group=group) for bits, group in [(3, 128), (8, 16)]),
    *(Format(8, group, wide=True, float_codes=True) for group in (16, 128)),
    replace(WITH_ZERO_POINTS, bits=8, group=256, wide=True, reordered=True),
]


def random_matrix(form, rows, columns, first_row=0):
    """Every code and step turns up, the extreme ones too."""
    total, fields = first_row + rows, {}
    for name, (dtype, count) in form.header.items():
        shape = total, count * -(-columns // 256)
        fields[name] = torch.randint(256, shape) if dtype == torch.uint8 else torch.randn(shape) / 64
    if form.float_steps:
        fields["steps"] %= 127
    if "high_bits" in fields:
        fields["high_bits"] = torch.randint(-(1 << 31), 1 << 31, fields["high_bits"].shape)
    codes = torch.randint(256 if form.grid else 1 << form.bits, (total, form.padded(columns))).byte()
    if form.grid:
        codes = codes[:, : form.padded(columns) * form.bits // 8]
    if form.float_codes:
        codes[codes | 128 == 255] -= 1  # NaN
    if form.powers:
        fields["scales"] = 116 + fields["scales"] % 8
    matrix = PackedMatrix(torch.zeros(form.nbytes(total, columns), dtype=torch.uint8), form, (total, columns))
    matrix.write(0, Rounded(codes, **fields))
    if form.rotated:
        matrix.input_factors.copy_(torch.rand(form.padded(columns)) + 0.5)
    if form.reordered:
        matrix.order[:columns] = torch.randperm(columns)
    return matrix.narrowed(first_row, rows)
