"""The kernels on a cache that the caller keeps, against their references."""

import math

import pytest
import torch

from kvpass.kernels.cpu.extension import native
from kvpass.kernels.cpu.program import CpuProgram
from kvpass.kernels.ops.dense_attention import AppendRow, DenseAttend, WriteRow
from kvpass.kernels.program import Columns

from ops import close, plain_step, run

pytestmark = pytest.mark.parametrize("variant", native.supported_variants())
SHAPES = [(1, 1, 1, 1, torch.float32), (3, 2, 70, 10, torch.bfloat16), (2, 3, 17, 64, torch.float16)]


def appended(variant, x, past, out):
    program = CpuProgram(variant)
    for var, tensor in enumerate((x, past, out)):
        program.bind(var, tensor)
    x_at, past_at, out_at = (Columns(var, 0, tensor.shape[1]) for var, tensor in enumerate((x, past, out)))
    program.add(AppendRow(x=x_at, past=past_at), out_at)
    program.run(0, 1, plain_step(len(x)))
    return out


@pytest.mark.parametrize(("tokens", "heads", "length", "size", "dtype"), SHAPES)
def test_a_row_is_appended_or_written_in_place(variant, tokens, heads, length, size, dtype):
    x, past = torch.randn(tokens, heads * size), torch.randn(tokens * heads * length, size).to(dtype)
    expected = AppendRow.compute(x=x, past=past)
    assert torch.equal(appended(variant, x, past, torch.empty_like(expected)), expected)
    place, twin = torch.tensor([[length // 2.0]]), past.clone()
    WriteRow.compute(x=x, cache=twin, place=place)
    for own in (place, place + length, -place - 1, place * math.nan):  # the others are no row's
        run(variant, "write_row", 0, plain_step(tokens), 2, x=x, cache=past, place=own)
        assert torch.equal(past, twin)


@pytest.mark.parametrize(("tokens", "heads", "length", "size", "dtype"), SHAPES)
@pytest.mark.parametrize("masks", [0, 1, 2])
def test_attention_matches_its_reference(variant, tokens, heads, length, size, dtype, masks):
    k, v = (torch.randn(tokens * heads * length, width).to(dtype) for width in (size, size + 3))
    arguments = {"q": torch.randn(tokens, 2 * heads * size), "k": k, "v": v, "kv_heads": heads, "scale": 0.3}
    if masks:
        bias = torch.randn(tokens if masks > 1 else 1, length)
        bias[0, -2:], bias[1:2] = -math.inf, -math.inf
        arguments["bias"] = bias.view(-1, 1)
    expected = DenseAttend.compute(**arguments)
    close(run(variant, "dense_attend", expected.shape[1], plain_step(tokens), 2, **arguments), expected)


def test_sizes_that_do_not_fit_are_refused(variant):
    x, kv = torch.randn(2, 8), torch.randn(12, 4)
    for past, out in ((kv, kv), (kv[:10], torch.empty(14, 4)), (kv, torch.empty(16, 4).half()), (kv, x)):
        with pytest.raises(ValueError, match=r"cache|heads"):
            appended(variant, x, past, out)
    for wrong in ({"v": kv[:8]}, {"kv_heads": 4}, {"kv_heads": 0}, {"bias": kv[:4, :1]}, {"q": x[:, :6]}):
        with pytest.raises(ValueError, match=r"cache|differ|bias|divide"):
            run(
                variant,
                "dense_attend",
                8,
                plain_step(2),
                **{"q": x, "k": kv, "v": kv, "kv_heads": 2} | wrong,
                scale=1.0,
            )
