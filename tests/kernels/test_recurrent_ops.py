"""The kernels of recurrent layers, against their references and against themselves."""

import math

import pytest
import torch

from kvpass.kernels.cpu.extension import native
from kvpass.kernels.ops import Op
from kvpass.kernels.step import CARRIED, NOWHERE, ZEROS, Step, Visit

import ops

CPU = native.supported_variants()
VARIANTS = [*CPU, pytest.param("triton", marks=pytest.mark.triton)]
TOKENS = 6


def case(name, columns):
    """The op's name, its constants, and what has a row for each token."""

    def rows(width):
        return torch.randn(TOKENS, width)

    if name == "conv":
        constants = {"weight": torch.randn(3, columns), "bias": torch.randn(columns), "activation": "silu"}
        return "causal_conv", {"shape": [1, 3, columns], **constants}, {"x": rows(columns)}
    if name.startswith("delta"):
        gate = -rows(2 if name == "delta by head" else 2 * 19).abs()
        inputs = {
            "q": rows(19),
            "k": rows(19) / 5,
            "v": rows(2 * columns),
            "gate": gate,
            "beta": rows(2).sigmoid(),
        }
        return "delta_rule", {"shape": [2, 19, columns]}, inputs
    heads, groups = (4, 2) if name == "scan by head" else (1, 1)
    a = -torch.rand(1, heads) if heads > 1 else -torch.rand(5, columns)
    inputs = {
        "x": rows(heads * columns),
        "dt": rows(a.shape[1]).abs(),
        "b": rows(5 * groups),
        "c": rows(5 * groups),
    }
    return (
        "selective_scan",
        {"shape": [heads, 5, columns], "a": a, "skip": torch.randn(heads * columns)},
        inputs,
    )


NAMES = ["conv", "delta by head", "delta by channel", "scan by head", "scan by element"]


def step_of(*sequences, logs=()):
    count = len({visit.row for visits in sequences for visit in visits})
    return Step([0] * count, [0] * count, [count], [], [], visits=list(sequences), logs=list(logs))


def run(variant, op, constants, inputs, pool, *sequences, rows=range(TOKENS), threads=1):
    own = {name: x[list(rows)] for name, x in inputs.items()}
    width = math.prod(constants["shape"][::2])
    return ops.run(variant, op, width, step_of(*sequences), threads, **constants, **own, state=pool)


def chain(rows, load, store):
    return [
        Visit(row, CARRIED if i else load, store if row == rows[-1] else NOWHERE)
        for i, row in enumerate(rows)
    ]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_mixer_matches_its_reference_and_touches_only_its_blocks(variant, name):
    # More than a task's columns, with whole strips, a whole vector and a rest.
    op, constants, inputs = case(name, 21 if variant == "triton" else 256 + 64 + 16 + 3)
    pool = torch.full((4, *constants["shape"]), math.nan)
    pool[1].normal_()
    visits = [Visit(0, ZEROS), Visit(1, store=0), Visit(2, store=3)], chain([3, 4, 5], 1, 1)
    expected_pool = pool.clone()
    expected = Op.by_name[op](**constants, **inputs, state=expected_pool, step=step_of(*visits)).reference()
    ops.close(run(variant, op, constants, inputs, pool, *visits, threads=2), expected)
    torch.testing.assert_close(pool, expected_pool, rtol=2e-5, atol=2e-5, equal_nan=True)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_mixers_bits_depend_on_neither_steps_nor_branches_nor_threads(variant, name):
    op, constants, inputs = case(name, 5 if variant == "triton" else 83)
    pool, arguments = torch.zeros(2, *constants["shape"]), (variant, op, constants, inputs)
    whole = run(*arguments, pool, chain(range(4), ZEROS, 0), rows=[0, 1, 2, 5], threads=3)
    first = run(*arguments, pool, chain([0], ZEROS, 1), rows=[0])
    # Rows 2 and 3 are wrong guesses, before the branch that the text takes.
    tree = [Visit(0, 1, 1), Visit(1), Visit(2), Visit(3), Visit(1, 1), Visit(4)]
    drafted = run(*arguments, pool, tree, rows=[1, 2, 3, 4, 5])
    assert torch.equal(torch.cat([first, drafted[[0, 1, 4]]]), whole)
    run(*arguments, pool, chain([0, 1], 1, 1), rows=[2, 5])
    assert torch.equal(pool[1], pool[0])


@pytest.mark.parametrize("variant", [CPU[0], VARIANTS[-1]])
def test_rows_are_stored_in_the_blocks_that_the_step_names(variant):
    sources, log = [torch.randn(3, 37), torch.randn(3, 2)], torch.zeros(3, 39)
    ops.run(
        variant,
        "store_rows",
        0,
        step_of(chain(range(3), ZEROS, 0), logs=[2, NOWHERE, 0]),
        sources=sources,
        log=log,
    )
    assert torch.equal(log[[2, 0]], torch.cat(sources, 1)[[0, 2]]) and not log[1].any()


@pytest.mark.parametrize("variant", [CPU[0], VARIANTS[-1]])
def test_a_step_or_a_shape_that_reaches_outside_is_refused(variant):
    good = chain(range(TOKENS), ZEROS, 0)
    for name in NAMES:
        op, constants, inputs = case(name, 7)
        pool = torch.zeros(2, *constants["shape"])
        for narrowed in inputs:
            with pytest.raises(ValueError):
                run(variant, op, constants, inputs | {narrowed: inputs[narrowed][:, 1:]}, pool, good)
        with pytest.raises(ValueError):
            run(variant, op, constants, inputs, pool[..., 1:].contiguous(), good)
    for last in (Visit(5, 2), Visit(5, -3), Visit(5, store=2), Visit(5, store=-2), Visit(6), Visit(-1)):
        with pytest.raises(ValueError):
            run(variant, op, constants, inputs, pool, [*good[:-1], last])
    with pytest.raises(ValueError):
        ops.run(
            variant,
            "store_rows",
            0,
            step_of(good[:1], logs=[3]),
            sources=[torch.ones(1, 2)],
            log=torch.ones(3, 2),
        )
