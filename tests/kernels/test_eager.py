"""Torch code on the kernels, against the same code on torch."""

import pytest
import torch
import torch.nn.functional as F

from kvpass.kernels.cpu.variants import native_backends
from kvpass.kernels.eager import OnKernels
from kvpass.kernels.single_ops import SingleOps

HEADS = [(2, 3, 70, 16)] * 3
# Each with the shapes of its tensors, and whether the kernels take it.
CALLS = {
    "linear": (F.linear, [(2, 5, 33), (7, 33), (7,)], True),
    "linear on a vector": (F.linear, [(33,), (7, 33)], True),
    "linear with one bias for all": (F.linear, [(5, 33), (7, 33), (1,)], False),
    "norm": (lambda x, *rest: F.layer_norm(x.mT, (33,), *rest, 0.1), [(2, 33, 5), (33,), (33,)], True),
    "norm over a plane": (
        lambda x, *rest: F.layer_norm(x, (3, 4), *rest),
        [(2, 3, 4), (3, 4), (3, 4)],
        False,
    ),
    "gelu": (F.gelu, [(2, 5, 33)], True),
    "gelu by tanh": (lambda x: F.gelu(x, approximate="tanh"), [(33,)], True),
    "patches": (lambda *given: F.conv2d(*given, (4, 2)), [(2, 3, 9, 8), (5, 3, 4, 2), (5,)], True),
    "patches in time": (
        lambda *given: F.conv3d(*given, None, (2, 4, 4)),
        [(2, 3, 2, 4, 4), (5, 3, 2, 4, 4)],
        True,
    ),
    "overlapping patches": (F.conv2d, [(2, 3, 9, 8), (5, 3, 4, 2)], False),
    "attention": (F.scaled_dot_product_attention, HEADS, True),
    "causal attention": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), HEADS, True),
    "attention with a mask": (F.scaled_dot_product_attention, [*HEADS, (2, 1, 70, 70)], True),
    "a mask for each head": (F.scaled_dot_product_attention, [*HEADS, (3, 70, 70)], False),
}


@pytest.mark.parametrize("backend", native_backends())
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
def test_each_call_gives_what_torch_does(backend, dtype, tolerance, monkeypatch):
    monkeypatch.setattr("kvpass.kernels.eager._LEAST_ATTENTION", 0)
    runs, call = [], SingleOps._call
    monkeypatch.setattr(SingleOps, "_call", lambda kernels: runs.append(1) or call(kernels))
    for name, (function, shapes, is_taken) in CALLS.items():
        runs.clear()
        tensors = [torch.randn(shape).to(dtype) for shape in shapes]
        with OnKernels(SingleOps(backend)):
            ours = function(*tensors)
        exact = function(*(tensor.double() for tensor in tensors))
        assert (ours.dtype, ours.shape, bool(runs)) == (dtype, exact.shape, is_taken), name
        assert (ours - exact).norm() <= tolerance * exact.norm(), name
