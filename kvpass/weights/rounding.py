"""kvpass's own weight formats, and rounding a matrix to one of them."""

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvpass.errors import KVPassError
from kvpass.kernels.interpreter import NARROW_DTYPES
from kvpass.kernels.packed import ROTATION, Format, PackedMatrix, row_runs
from kvpass.kernels.single_ops import native_ops
from kvpass.weights.origin import releasing
from kvpass.weights.read_only import unpacked

# Rotated weights are close to normally distributed, so these lie closer together in the middle.
_LEVELS = (1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241)
_4_BITS = Format(4, ROTATION, zero=128, levels=_LEVELS, rotated=True)
_6_BITS = Format(6, ROTATION, zero=32, rotated=True)
_8_BITS = Format(8, ROTATION, zero=128, rotated=True)
# For each value of `weights`: the format of most matrices, and that of the sensitive ones.
FORMATS = {"int8": (_8_BITS, _8_BITS), "int4": (_4_BITS, _6_BITS)}
# For drafts. Without VNNI, levels below 128 take two thirds of the instructions.
DRAFT_FORMATS = (
    Format(4, ROTATION, zero=64, levels=tuple((n + 1) // 2 for n in _LEVELS), rotated=True),
    _6_BITS,
)

_SAMPLED_ROWS = 512
# Rounding favours an input only up to this size, against the median, as the rest of its group pays for it.
_LARGEST_INPUT = 64


def round_into(
    matrix: PackedMatrix,
    weights: Tensor,
    input_squares: Tensor | None,
    release: Callable[[], None],
    name: str,
) -> None:
    """`input_squares` is the mean square of each input, if that is known."""
    steps = rounding_steps(matrix, weights, input_squares, name)
    next(steps)
    release()
    for _ in releasing(steps, release):
        pass


def rounding_steps(
    matrix: PackedMatrix, weights: Tensor, input_squares: Tensor | None, name: str, is_quick: bool = False
) -> Iterator[None]:
    """The same work, with a pause after its input factors and after each few rows."""
    factors = _input_factors(weights, input_squares, matrix.format.padded(weights.shape[1]))
    matrix.input_factors.copy_(factors)
    yield
    for run in row_runs(*weights.shape):
        rows = unpacked(weights[run].detach()).cpu()
        rows = rows if rows.dtype in NARROW_DTYPES else rows.float()
        scales = native_ops().round_into(matrix.narrowed(run.start, len(rows)), rows, is_quick)
        if not scales.half().isfinite().all():
            raise KVPassError(
                f"The weight {name!r} cannot be quantised: it holds values that are not finite, or that are "
                "millions of times larger than the rest. Check the checkpoint, or leave out weights=."
            )
        yield


def _input_factors(weights: Tensor, input_squares: Tensor | None, padded: int) -> Tensor:
    """What each input is multiplied by, and its column divided by.

    Rotation spreads a group's error evenly, so the error in the output is least where a column and its
    input are equally far from their usual sizes. Random signs keep a row's mean from gathering in one place.
    """
    rows, columns = weights.shape
    # In fp64, so that the order of the sum, which follows the thread count, does not show in the result.
    sample = weights[torch.arange(0, rows, max(1, rows // _SAMPLED_ROWS), device=weights.device)]
    sizes = sum(sample[run].cpu().double().square().sum(0) for run in row_runs(*sample.shape)) / len(sample)
    typical = torch.as_tensor(sizes).sqrt().mean()
    ratios = (sizes**0.5 / typical).nan_to_num(1).clamp(min=1 / 8)
    if input_squares is not None:
        # A short probe misses inputs that are large only now and then, so none is taken to be small.
        ratios /= (1 + input_squares / input_squares.median()).sqrt().nan_to_num(1).clamp(max=_LARGEST_INPUT)
    signs = torch.from_numpy(_signs(padded))
    # The divisor puts the scales in the middle of fp16's range.
    return (signs * F.pad(ratios.sqrt(), (0, padded - columns), value=1) * (typical or 1) / 16).bfloat16()


@lru_cache(maxsize=8)
def _signs(count: int) -> np.ndarray:
    return np.array([(-1) ** (i * 2654435761 % 2**32).bit_count() for i in range(count)])
