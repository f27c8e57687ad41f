"""Each group of layers has its own block tables, and blocks behind a window need not be there."""

import math
from dataclasses import replace

import kvpass.kernels.cpu._native as native
import pytest
import torch

from kvpass.compiler.compile import compile_model
from kvpass.kernels import ops
from kvpass.kernels.ops.attention import read_kv
from kvpass.kernels.step import BLOCK_SIZE, Step

import tiny
from ops import Sequences, run

VARIANTS = [*native.supported_variants(), pytest.param("triton", marks=pytest.mark.triton), "reference"]


def attention(variant, sequences, ranges, pool, step, **scoring):
    _, q, kv, _ = sequences.part(ranges)
    group = {"group": scoring.get("group", 0)}
    calls = [("store_kv", 0, kv | group | {"keys": pool["keys"], "values": pool["values"]})]
    calls += [("seal_kv", 0, pool | group)] * ("sealed" in pool)
    calls += [("attend", sequences.width, {"q": q, "scale": 0.2} | pool | scoring)]
    for op, width, arguments in calls:
        if variant == "reference":
            result = ops.Op.by_name[op].compute(**arguments, step=step)
        else:
            result = run(variant, op, width, step, 3, **arguments)
    return result


def filled(sequences, lengths, bits):
    pool = sequences.empty_pool(bits)
    step, _, kv, _ = sequences.part([range(length) for length in lengths])
    ops.StoreKV.compute(**kv, keys=pool["keys"], values=pool["values"], step=step)
    if bits:
        ops.SealKV.compute(**pool, step=step)
    return pool


@pytest.mark.parametrize("bits", [0, 8])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_layer_reads_and_checks_only_the_tables_of_its_own_group(variant, bits):
    sequences = Sequences([130, 3], 1, 2, 16, 16, torch.bfloat16, rotary=False)
    ranges = [range(126, 130), range(1, 3)]
    step, pool, twin = sequences.part(ranges)[0], *(filled(sequences, [126, 1], bits) for _ in range(2))
    expected = attention(variant, sequences, ranges, twin, step)

    larger = [[1000] * len(table) for table in step.blocks]  # as if their pools were
    step = replace(
        step, blocks=larger + step.blocks + larger, sealed_blocks=larger + step.sealed_blocks + larger
    )
    assert torch.equal(attention(variant, sequences, ranges, pool, step, group=1), expected)
    torch.testing.assert_close(pool, twin, rtol=0, atol=0, equal_nan=True)
    for group in (0, 2, 3):
        with pytest.raises((ValueError, IndexError)):
            attention(variant, sequences, ranges, pool, step, group=group)


@pytest.mark.parametrize(
    ("window", "start", "count", "bits"),
    [(1, 64, 1, 0), (65, 128, 3, 8), (66, 128, 2, 0), (100, 380, 20, 4), (257, 576, 1, 0), (258, 511, 2, 8)],
)
@pytest.mark.parametrize("variant", VARIANTS)
def test_any_block_can_stand_in_for_those_behind_the_window(variant, window, start, count, bits):
    sequences = Sequences([start + count, 1], 1, 2, 32, 32, torch.bfloat16, rotary=False)
    blocks = len(sequences.tables[0])
    sequences.tables = sequences.sealed_tables = [list(range(1, 1 + blocks)), [0]]
    ranges, pool = [range(start, start + count), range(0)], filled(sequences, [start, 0], bits)
    step, scoring = sequences.part(ranges)[0], {"window": window, "round_inputs": True}
    expected = attention(variant, sequences, ranges, pool, step, **scoring)

    behind = (start - window + 1) // BLOCK_SIZE
    tables = [[0] * behind + sequences.tables[0][behind:], [0]]
    step = replace(step, blocks=tables, sealed_blocks=tables)
    assert pool["values"][0].isnan().all()
    assert torch.equal(attention(variant, sequences, ranges, pool, step, **scoring), expected)


def test_reading_kv_gives_zeros_for_the_blocks_before_its_start():
    keys, values = torch.ones(2, 1, 4, BLOCK_SIZE), torch.ones(2, 1, BLOCK_SIZE, 4)
    keys[0] = values[0] = math.nan
    for part in read_kv(keys, values, [0, 1], 100, start=70):
        assert not part[:, :BLOCK_SIZE].any() and part[:, BLOCK_SIZE:].eq(1).all()


@pytest.mark.parametrize("backend", ["torch", "generic", pytest.param("triton", marks=pytest.mark.triton)])
@torch.inference_mode()
def test_tokens_read_the_position_table_at_their_table_rows(backend):
    device = tiny.TRITON_DEVICE if backend == "triton" else "cpu"
    model = tiny.model(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, device=device)
    decoder, ids, rows = compile_model(model, backend), [5, 6, 7], [9, 100, 2]
    logits = decoder(Step(ids, [0, 1, 2], [3], [[0]], [0, 1, 2], table_rows=rows))
    given = torch.tensor([[ids], [rows], [[1, 1, 1]]], device=device)
    expected = model(given[0], position_ids=given[1], attention_mask=given[2]).logits[0]
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)
    with pytest.raises((ValueError, IndexError)):
        decoder.backend.run(Step(ids, [0, 1, 2], [3], [[0]], [], table_rows=[0, 0, 1 << 20]))
