import pytest
import torch
from transformers import masking_utils

from kvpass.compiler.capture.masks import Fills, Window, window_of
from kvpass.errors import Unsupported

CPU = torch.device("cpu")


def test_a_causal_mask_has_no_window():
    assert window_of(masking_utils.causal_mask_function, None, CPU, Fills()) == Window(0)


@pytest.mark.parametrize("window", [1, 2, 4096, 3_000_000])
def test_a_window_is_read_from_the_mask_however_wide(window):
    mask = masking_utils.sliding_window_causal_mask_function(window)
    assert window_of(mask, window, CPU, Fills()) == Window(window)


@pytest.mark.parametrize("size", [2, 8192, 3_000_000])
def test_chunks_are_read_from_the_mask(size):
    mask = masking_utils.chunked_causal_mask_function(size, torch.zeros(1, dtype=torch.long))
    assert window_of(mask, size, CPU, Fills()) == Window(size, chunked=True)
    with pytest.raises(Unsupported, match="neither"):
        window_of(mask, size + 1, CPU, Fills())


def test_a_mask_may_read_a_value_for_each_token_only_if_one_value_fills_them():
    with Fills() as fills:
        no_images, changed, counted = (
            torch.full([1, 7], -1),
            torch.full([1, 7], -1),
            torch.arange(7)[None] // 9 - 1,
        )
    changed[0, 3] = 0

    def window(images):
        mask = masking_utils.or_masks(
            masking_utils.causal_mask_function, masking_utils.blockwise_overlay(images)
        )
        return window_of(mask, None, CPU, fills)

    assert window(no_images) == Window(0)
    for images in (changed, counted):
        with pytest.raises(Unsupported, match="a value for each token"):
            window(images)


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
        window_of(mask, None, CPU, Fills())
