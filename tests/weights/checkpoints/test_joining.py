import gguf
import pytest
import torch

from kvpass.kernels.packed import Format, PackedMatrix, row_runs
from kvpass.weights.checkpoints.checkpoint import Quantised
from kvpass.weights.checkpoints.gguf.blocks import BLOCK_TYPES
from kvpass.weights.checkpoints.joining import joined, picked

COLUMNS = 512


def source(name, rows):
    """Bytes below 60 make finite scales."""
    kind = BLOCK_TYPES[name]
    inputs = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][0]
    data = torch.randint(60, (rows, COLUMNS // inputs * sum(kind.sizes)), dtype=torch.uint8)

    def read(run):
        assert run.start % 32 == 0 and (run.stop % 32 == 0 or run.stop == rows)
        return kind.rounded(data[run])

    return Quantised(kind.format, (rows, COLUMNS), read)


def values(quantised):
    data = torch.zeros(quantised.format.nbytes(*quantised.shape), dtype=torch.uint8)
    matrix = PackedMatrix(data, quantised.format, quantised.shape)
    for run in row_runs(len(matrix), 1 << 13):
        matrix.write(run.start, quantised.read(run))
    return matrix.unpack(torch.arange(len(matrix)))


@pytest.mark.parametrize(
    "names",
    [("Q4_K",) * 3, ("Q4_K", "Q6_K", "Q2_K"), ("Q4_0", "Q8_0", "IQ4_NL"), ("MXFP4", "IQ2_XS", "Q8_0")],
)
def test_joined_and_picked_rows_keep_their_values(names):
    parts = [source(name, rows) for name, rows in zip(names, (70, 5, 100), strict=True)]
    expected, rows = torch.cat(list(map(values, parts))), torch.randint(175, (90,))
    assert torch.equal(values(joined(parts)), expected)
    assert torch.equal(values(picked(joined(parts), rows)), expected[rows])


def test_formats_that_no_kernel_holds_together_are_refused():
    whole = source("Q8_0", 4)
    with pytest.raises(ValueError, match="no one format"):
        joined([whole, whole._replace(format=Format(8, 32, float_codes=True))])
