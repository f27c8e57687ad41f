from typing import Any

import torch
from torch.fx import Node

from kvpass.passes.graph import (
    Pass,
    arguments,
    aten,
    calls,
    evaluate,
    is_constant,
    replace,
    same_shape_and_dtype,
    val,
)
from kvpass.upstream.torch_private import named_arguments


class DropWholeMasks(Pass):
    """x[mask]  ->  x          x[mask] = y  ->  y, or x if the mask is False

    For a constant mask over the batch, as where a model picks an adapter by the text's language.
    """

    def rewrite(self, node: Node) -> None:
        if is_constant(node) or not calls(node, aten.index.Tensor, aten.index_put.default):
            return
        x, indices, *written = arguments(node)
        if len(indices) != 1 or not _is_one_flag(mask := indices[0]):
            return
        is_set = evaluate(mask).item()
        if is_set != bool(written):
            if same_shape_and_dtype(x, node):
                node.replace_all_uses_with(x)
        elif is_set and not is_constant(written[0]) and not named_arguments(node)["accumulate"]:
            replace(node, aten.expand.default, written[0], list(val(node).shape))


def _is_one_flag(mask: Any) -> bool:
    return is_constant(mask) and val(mask).dtype == torch.bool and val(mask).shape == (1,)
