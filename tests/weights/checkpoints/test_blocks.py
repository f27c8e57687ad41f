"""GGUF's block types against the gguf package's dequantisers."""

import gguf
import numpy as np
import pytest
import torch

from kvpass.kernels.packed import PackedMatrix
from kvpass.kernels.single_ops import native_ops
from kvpass.weights.checkpoints.gguf.blocks import BLOCK_TYPES

ROWS, COLUMNS = 40, 768


@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_any_bytes_have_the_values_that_gguf_gives_them_in_little_more_room(name):
    kind, form = gguf.GGMLQuantizationType[name], BLOCK_TYPES[name].format
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (ROWS, COLUMNS // weights * size), dtype=np.uint8)
    matrix = PackedMatrix(torch.zeros(form.nbytes(ROWS, COLUMNS), dtype=torch.uint8), form, (ROWS, COLUMNS))
    matrix.write(0, BLOCK_TYPES[name].rounded(torch.from_numpy(data)))
    expected = torch.from_numpy(gguf.dequantize(data, kind))
    # The largest power of two is NaN in the specification, and the kernels take denormal scales for zero.
    finite = expected.isfinite() & (expected.abs() < 2.0**127) & (expected != 0 if form.powers else True)
    assert finite.float().mean() > 0.8
    assert torch.equal(matrix.unpack(torch.arange(ROWS))[finite], expected[finite])
    native_ops().unpack(matrix, list(range(ROWS)), found := torch.empty(ROWS, COLUMNS))
    torch.testing.assert_close(found[finite], expected[finite], rtol=0, atol=2.0**-123)
    assert form.panel_bytes(COLUMNS) <= (1.25 if name == "TQ1_0" else 1.09) * data[:16].nbytes
