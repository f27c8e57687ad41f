"""The format of quantised KV, in its torch reference."""

import pytest
import torch

from kvpass.kernels.sealed import SealedFormat
from kvpass.kernels.step import BLOCK_SIZE

# The error of rounding a normal variable to 2^bits levels over its range, with a tenth to spare.
RELATIVE_ERROR = {2: 0.38, 3: 0.21, 8: 0.0065, 4: 0.1}


def round_trip(bits, keys, values):
    layout = SealedFormat(bits, keys.shape[-1], values.shape[-1])
    records = layout.seal(keys, values)
    assert records.shape == (*keys.shape[:-2], layout.record_bytes) and records.dtype == torch.uint8
    return layout.unseal(records)


@pytest.mark.parametrize(("bits", "ratio"), [(8, 1.85), (4, 3.5)])
@pytest.mark.parametrize("size", [16, 24, 32, 64, 80, 96, 128, 256, 512])
def test_a_record_with_its_scales_is_much_smaller_than_16_bits(bits, ratio, size):
    assert 2 * 2 * BLOCK_SIZE * size / SealedFormat(bits, size, size).record_bytes >= ratio


@pytest.mark.parametrize(("bits", "ratio"), [(3, 4.5), (2, 6)])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_the_fewest_bits_reach_their_ratio_where_no_line_is_padded(bits, ratio, size):
    assert 2 * 2 * BLOCK_SIZE * size / SealedFormat(bits, size, size).record_bytes >= ratio


@pytest.mark.parametrize("bits", [8, 4, 3, 2])
@pytest.mark.parametrize("sizes", [(1, 1), (7, 5), (64, 64), (300, 24)])
@pytest.mark.parametrize("magnitude", [1e-15, 1, 1e15])
def test_the_error_is_that_of_rounding_at_any_magnitude(bits, sizes, magnitude):
    exact = [torch.randn(5, 9, BLOCK_SIZE, size) * magnitude for size in sizes]
    for rounded, x in zip(round_trip(bits, *exact), exact, strict=True):
        assert (rounded - x).double().norm() <= RELATIVE_ERROR[bits] * x.double().norm()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("plant", [lambda x: x * 100, lambda x: x + 100], ids=["wide", "offset"])
def test_outlier_channels_cost_the_others_nothing(bits, plant):
    keys = torch.randn(40, BLOCK_SIZE, 64)
    keys[..., [3, 35]] = plant(keys[..., [3, 35]])
    error = (round_trip(bits, keys, keys)[0] - keys).std((0, 1))
    assert (error <= 1.1 * RELATIVE_ERROR[bits] * keys.std((0, 1))).all()
    # At 4 bits they are among those that get more.
    assert (error[[3, 35]] <= 1.2 * RELATIVE_ERROR[8] * keys.std((0, 1))[[3, 35]]).all()


@pytest.mark.parametrize("bits", [3, 2])
def test_a_token_with_small_values_is_spared_most_of_the_error(bits):
    values = torch.randn(40, BLOCK_SIZE, 64)
    values[:, 9] /= 30
    errors = (round_trip(bits, values, values)[1] - values).std((0, 2))
    assert errors[9] < 0.15 * errors.median() and errors.median() < 1.15 * RELATIVE_ERROR[bits]


@pytest.mark.parametrize("bits", [8, 4, 3, 2])
def test_constant_channels_come_back_as_they_were(bits):
    x = torch.tensor([0.0, 3.0, -1e30, 0.1]).expand(BLOCK_SIZE, 4)
    torch.testing.assert_close(
        round_trip(bits, x[:, [0, 1, 3]], x[:, 2:3]), (x[:, [0, 1, 3]], x[:, 2:3]), rtol=1e-4, atol=1e-9
    )
