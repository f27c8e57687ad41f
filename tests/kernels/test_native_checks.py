"""Native code refuses every shape or index that would take it outside its tensors."""

import pytest
import torch

from kvpass.kernels import ops
from kvpass.kernels.cpu.program import CpuProgram
from kvpass.kernels.packed import Format, PackedMatrix
from kvpass.kernels.program import Columns, Pool
from kvpass.kernels.sealed import SealedFormat
from kvpass.kernels.step import BLOCK_SIZE, Step

X, OUT, WEIGHT = Columns(0, 0, 8), Columns(1, 0, 8), Columns(2, 0, 8)
POOLS = {"keys": Pool(3, (1, 8, BLOCK_SIZE)), "values": Pool(4, (1, BLOCK_SIZE, 8))}
ATTEND = {"q": X, "scale": 1.0, **POOLS}
RECORD = SealedFormat(4, 8, 8).record_bytes
SEALED = {"sealed": Pool(6, (1, RECORD)), "bits": 4}
STEP = {"token_ids": [0, 1], "positions": [0, 1], "lengths": [2], "blocks": [[0]], "wanted": [1]}


@pytest.fixture
def program():
    program = CpuProgram("generic")
    shapes = [(2, 8), (2, 8), (8, 8), (2, 1, 8, BLOCK_SIZE), (2, 1, BLOCK_SIZE, 8)]
    for var, shape in enumerate(shapes):
        program.bind(var, torch.ones(shape))
    program.bind(5, torch.ones(2, 8, dtype=torch.bfloat16))
    program.bind(6, torch.zeros(2, 1, RECORD, dtype=torch.uint8))
    program.bind(7, torch.zeros(2, RECORD + 1, dtype=torch.uint8))
    return program


def assert_refused_and_still_usable(program, op, out, arguments, step, complaint):
    program.add(ops.Op.by_name[op](**arguments), out)
    with pytest.raises(ValueError, match=complaint):
        program.run(0, 1, Step(**STEP | step))
    result = torch.zeros(2, 8)
    program.bind(OUT.var, result)
    program.add(ops.Linear(x=X, weights=[WEIGHT]), OUT)
    program.run(1, 2, Step(**STEP))
    assert (result == 8).all()


@pytest.mark.parametrize(
    ("op", "out", "arguments", "complaint"),
    [
        ("linear", OUT, {"x": Columns(9, 0, 8), "weights": [WEIGHT]}, "not bound"),
        ("linear", OUT, {"x": Columns(0, 1, 8), "weights": [WEIGHT]}, "outside its var"),
        ("linear", OUT, {"x": Columns(0, -1, 8), "weights": [WEIGHT]}, "outside its var"),
        ("linear", OUT, {"x": Columns(0, 2**62, 2**62), "weights": [WEIGHT]}, "outside its var"),
        ("linear", OUT, {"x": Columns(0, 0, 4), "weights": [WEIGHT]}, "does not match"),
        ("linear", OUT, {"x": X, "weights": [WEIGHT, WEIGHT]}, "wrong width"),
        ("linear", OUT, {"x": X, "weights": []}, "needs a weight"),
        ("linear", OUT, {"x": X, "weights": [WEIGHT, Columns(5, 0, 8)]}, "differ in dtype"),
        ("linear", OUT, {"x": X, "weights": [WEIGHT], "bias": Columns(0, 0, 4)}, "wrong width"),
        ("linear", OUT, {"x": Columns(5, 0, 8), "weights": [WEIGHT]}, "fp32"),
        ("gated_linear", OUT, {"x": X, "weights": [WEIGHT]}, "two weights"),
        ("norm", OUT, {"x": X, "size": 0, "eps": 0.1, "centred": False}, "does not divide"),
        ("norm", OUT, {"x": X, "size": 3, "eps": 0.1, "centred": False}, "does not divide"),
        ("gather", OUT, {"sources": [X], "columns": [8] * 8}, "out of range"),
        ("gather", OUT, {"sources": [X], "columns": [-1] * 8}, "out of range"),
        ("linear", OUT, {"x": X, "weights": [Columns(6, 0, 8)]}, "nothing else, must be bytes"),
        ("select_rows", OUT, {"x": X}, "wanted rows"),
        ("attend", OUT, ATTEND | {"window": -1}, "window"),
        *(("attend", OUT, ATTEND | {"group": group}, "no block tables") for group in (-1, 1)),
        ("attend", OUT, ATTEND | {"bias": Columns(0, 0, 1)}, "mask is shorter"),
        ("attend", OUT, ATTEND | {"cos": X, "sin": X, "first": [0] * 8, "second": [8] * 8}, "out of range"),
        ("attend", OUT, ATTEND | {"cos": X, "sin": X, "first": [0], "second": [0]}, "head size"),
        ("attend", OUT, ATTEND | {"values": Pool(4, (1, 8, 16))}, "wrong size"),
    ],
)
def test_a_bad_instruction_is_refused(program, op, out, arguments, complaint):
    assert_refused_and_still_usable(program, op, out, arguments, {}, complaint)


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        ({"positions": [0]}, "one position"),
        ({"positions": [0, -1]}, "out of range"),
        ({"positions": [0, BLOCK_SIZE]}, "has no block"),
        ({"blocks": [[2]]}, "outside the pool"),
        ({"blocks": [[-1]]}, "out of range"),
        ({"blocks": []}, "block table"),
        ({"lengths": [1, 1], "blocks": [[0], [1], [0]]}, "block table"),
        ({"lengths": [3]}, "exceed"),
        ({"lengths": [1]}, "no sequence"),
        ({"wanted": [2]}, "wanted row"),
        ({"parents": [-1]}, "one parent"),
        *(({"parents": [-1, parent]}, "earlier row") for parent in (-2, 1, 2**40)),
        ({"parents": [-1, 0], "lengths": [1, 1], "blocks": [[0], [1]]}, "same sequence"),
        ({"parents": [-1, 0], "positions": [0, 2]}, "one position after"),
        (
            {"token_ids": [0] * 3, "positions": [62, 63, 63], "lengths": [3], "parents": [-1, 0, 0]},
            "one block",
        ),
        ({"token_ids": [0] * 3, "positions": [5, 0, 6], "lengths": [3], "parents": [-1, -1, 0]}, "together"),
        ({"token_ids": [0] * 3, "positions": [0, 1, 2], "lengths": [3]}, "too few rows"),
    ],
)
@pytest.mark.parametrize("op", ["store_kv", "attend"])
def test_a_bad_step_is_refused(program, op, step, complaint):
    out, arguments = (OUT, ATTEND) if op == "attend" else (None, {"k": X, "v": X, **POOLS})
    assert_refused_and_still_usable(program, op, out, arguments, step, complaint)


@pytest.mark.parametrize(
    ("change", "tables", "complaint"),
    [
        ({"bits": 5}, [[0]], "4 or 8 bits"),
        ({"bits": 8}, [[0]], "wrong size"),
        ({"sealed": None}, [[0]], "not bound"),
        ({"sealed": Pool(0, (1, 8))}, [[0]], "must be bytes"),
        ({"sealed": Pool(7, (1, RECORD))}, [[0]], "even addresses"),
        ({}, [], "needs a table"),
        ({}, [[]], "differ in size"),
        ({}, [[0], [0]], "differ in size"),
        ({}, [[2]], "outside the pool"),
        ({}, [[-1]], "out of range"),
    ],
)
@pytest.mark.parametrize("op", ["seal_kv", "attend"])
def test_bad_sealed_blocks_are_refused(program, op, change, tables, complaint):
    out, arguments = (OUT, ATTEND) if op == "attend" else (None, POOLS)
    step = {"sealed_blocks": tables}
    assert_refused_and_still_usable(program, op, out, arguments | SEALED | change, step, complaint)


@pytest.mark.parametrize(
    ("indices", "step", "complaint"),
    [
        ("token_ids", {"token_ids": [0, 8]}, "vocabulary"),
        ("token_ids", {"token_ids": [0, -1]}, "out of range"),
        ("table_rows", {"positions": [0, 8]}, "position table"),
        *(("table_rows", {"table_rows": rows}, "position table") for rows in ([0, 8], [0, -1], [0])),
    ],
)
def test_a_look_up_past_its_table_is_refused(program, indices, step, complaint):
    arguments = {"table": WEIGHT, "indices": indices}
    assert_refused_and_still_usable(program, "embedding", OUT, arguments, step, complaint)


@pytest.mark.parametrize(
    "tensor", [torch.ones(4, 8).T, torch.ones(1, 8).expand(4, 8), torch.ones(2, 2).double()]
)
def test_a_tensor_that_the_kernels_cannot_read_is_refused(program, tensor):
    with pytest.raises(ValueError, match="a tensor"):
        program.bind(0, tensor)


def test_a_range_outside_the_program_and_an_unknown_variant_are_refused(program):
    with pytest.raises(ValueError, match="no such range"):
        program.run(0, 1, Step(**STEP))
    with pytest.raises(ValueError, match="cannot run"):
        CpuProgram("avx9000")


def packed(form, shape=(8, 8), first_row=0):
    return PackedMatrix(
        torch.zeros(Format(4, 32, reordered=True).nbytes(8, 8), dtype=torch.uint8), form, shape, first_row
    )


@pytest.mark.parametrize(
    ("matrix", "complaint"),
    [
        (packed(Format(8, 32)), "too few bytes"),
        (packed(Format(4, 32), (17, 8)), "too few bytes"),
        (packed(Format(4, 32), (8, 33)), "too few bytes"),
        (packed(Format(4, 32), first_row=9), "too few bytes"),
        (packed(Format(4, 32), first_row=-1), "no such rows"),
        (packed(Format(7, 32)), "2 to 6 bits"),
        (packed(Format(4, 48)), "a group is"),
        (packed(Format(4, 16)), "no kernel"),
        (packed(Format(4, 32, levels=(1, 2))), "then 16"),
        (packed(Format(4, 64, rotated=True)), "cannot be rotated"),
    ],
)
def test_a_packed_matrix_must_be_all_there_in_a_known_format(program, matrix, complaint):
    with pytest.raises(ValueError, match=complaint):
        program.bind(WEIGHT.var, matrix)


@pytest.mark.parametrize(
    ("op", "arguments", "complaint"),
    [
        ("linear", {"x": Columns(8, 0, 8), "weights": [WEIGHT]}, "only weights and tables"),
        ("linear", {"x": Columns(0, 0, 4), "weights": [Columns(8, 0, 4)]}, "whole rows"),
        ("linear", {"x": X, "weights": [WEIGHT, Columns(8, 0, 8)]}, "differ in dtype"),
        ("round_weights", {"x": X, "matrix": Columns(8, 0, 8)}, "only rotated groups"),
        ("round_weights", {"x": X, "matrix": WEIGHT}, "only a packed matrix"),
    ],
)
def test_a_packed_matrix_is_refused_where_it_does_not_fit(program, op, arguments, complaint):
    program.bind(8, packed(Format(4, 32)))
    assert_refused_and_still_usable(program, op, OUT, arguments, {}, complaint)


def test_an_order_that_is_out_of_range_stays_inside_the_rows(program):
    matrix, padded = packed(Format(4, 32, reordered=True)), torch.full((2, 64), 7.0)
    matrix.order[:] = torch.tensor([8, -1, 2**31 - 1, 40]).repeat(8)
    program.bind(WEIGHT.var, matrix)
    program.bind(OUT.var, padded)
    program.add(ops.Linear(x=X, weights=[WEIGHT]), OUT)
    program.add(ops.Embedding(table=WEIGHT, indices="token_ids"), OUT)
    program.run(0, 2, Step(**STEP))
    assert not padded[:, :8].any() and (padded[:, 8:] == 7).all()
