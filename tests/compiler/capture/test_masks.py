import pytest
import torch
from transformers import masking_utils

from kvpass.compiler.capture.masks import window_of
from kvpass.errors import Unsupported

CPU = torch.device("cpu")


def test_a_causal_mask_has_no_window():
    assert window_of(masking_utils.causal_mask_function, None, CPU) == 0


@pytest.mark.parametrize("window", [1, 2, 4096, 3_000_000])
def test_a_window_is_read_from_the_mask_however_wide(window):
    assert window_of(masking_utils.sliding_window_causal_mask_function(window), window, CPU) == window


@pytest.mark.parametrize(
    ("mask", "complaint"),
    [
        (lambda b, h, q, k: k >= 0, "not causal"),
        (lambda b, h, q, k: (k <= q) & (q // 8192 == k // 8192), "neither"),
        (lambda b, h, q, k: (k <= q) & (q // 2 == k // 2), "neither"),
        (lambda b, h, q, k: (k <= q) & ((k < 4) | (k > q - 100)), "neither"),
    ],
)
def test_any_other_mask_is_refused(mask, complaint):
    with pytest.raises(Unsupported, match=complaint):
        window_of(mask, None, CPU)
