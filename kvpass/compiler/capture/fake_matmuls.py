"""Fake results for matmuls and attention, for runs that only find out which ops a model calls.

Such a run reads no matrix, so its time does not grow with the weights.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from kvpass.kernels.ops import ExpertLinear
from kvpass.kernels.ops.recurrent import MIXERS, Mixer
from kvpass.passes.captured_ops import CausalAttention
from kvpass.passes.graph import aten
from kvpass.upstream.torch_private import GROUPED_MM


def _of_mixer(kind: type[Mixer], **given: Any) -> tuple[Tensor, int]:
    return given[kind.inputs[0]], kind(**given).out_width()


# From an op's arguments: one that has the result's dtype, and the result's last size.
_Rule = Callable[..., tuple[Tensor, int]]
MATMULS: dict[Any, _Rule] = {
    aten.mm.default: lambda x, matrix: (x, matrix.shape[-1]),
    aten.addmm.default: lambda _, x, matrix, **__: (x, matrix.shape[-1]),
    aten.bmm.default: lambda x, matrices: (x, matrices.shape[-1]),
    aten.baddbmm.default: lambda _, x, matrices, **__: (x, matrices.shape[-1]),
    aten.linear.default: lambda x, weight, *_: (x, len(weight)),
    aten.scaled_dot_product_attention.default: lambda q, _, v, *__, **___: (q, v.shape[-1]),
    GROUPED_MM: lambda x, stack, *_, **__: (x, stack.shape[-1]),
    CausalAttention: lambda q, **rest: (q, CausalAttention(q=q, **rest).out_width()),
    ExpertLinear: lambda x, **rest: (x, ExpertLinear(x=x, **rest).out_width()),
    **{kind: functools.partial(_of_mixer, kind) for kind in MIXERS},
}


def fake_result(op: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A tensor of the product's shape and dtype."""
    x, width = MATMULS[op](*args, **kwargs)
    # Not zeros, which a router would divide by their sum.
    return x.new_full((*x.shape[:-1], width), 0.5)
