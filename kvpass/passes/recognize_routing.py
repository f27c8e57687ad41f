import operator
from typing import Any

import torch
from torch.fx import Node

from kvpass.kernels import ops
from kvpass.passes.graph import (
    Pass,
    arguments,
    aten,
    calls,
    insert,
    insert_op,
    is_constant,
    is_last_dim,
    replace,
    shaped,
    val,
)
from kvpass.upstream.torch_private import named_arguments

_ALONG_A_DIM = (aten._softmax.default, aten.sum.dim_IntList, aten.topk.default, aten.gather.default)


class RecognizeRouting(Pass):
    """topk(softmax(x), k)  ->  p = softmax(x);  places = top_places(p, k);  take(p, places), long(places)

    These are what routers are made of. Places stay floats, unless an op that has no kernel reads them.
    """

    def rewrite(self, node: Node) -> None:
        if is_constant(node):
            return
        if calls(node, aten._to_copy.default) and val(node).dtype == torch.float32:
            if (places := _as_floats(node.args[0])) is not None:
                node.replace_all_uses_with(places)
        elif calls(node, aten.index.Tensor):
            _look_up(node, *arguments(node))
        elif calls(node, *_ALONG_A_DIM):
            x, given = arguments(node)[0], named_arguments(node)
            dims = given["dim"] if isinstance(given["dim"], list | tuple) else [given["dim"]]
            if _is_varying_fp32(x) and len(dims) == 1 and is_last_dim(x, dims[0]):
                _along_last_dim(node, x, given)


def _along_last_dim(node: Node, x: Node, given: dict[str, Any]) -> None:
    *leading, size = val(x).shape
    if calls(node, aten._softmax.default):
        replace(node, ops.Softmax(x=x, size=size))
    elif calls(node, aten.sum.dim_IntList) and val(node).dtype == torch.float32:
        sums = insert_op(node, ops.SumRuns(x=x, size=size))
        replace(node, aten.reshape.default, sums, list(val(node).shape))
    elif calls(node, aten.topk.default) and given["largest"]:
        places = insert_op(node, ops.TopPlaces(x=x, size=size, count=given["k"]))
        for item in list(node.users):
            if calls(item, operator.getitem) and item.args[1] == 0:
                replace(item, ops.Take(x=x, places=places, size=size))
            else:
                replace(item, aten._to_copy.default, places, dtype=torch.long)
    elif (found := _as_floats(given.get("index"))) is not None and list(val(node).shape[:-1]) == leading:
        replace(node, ops.Take(x=x, places=found, size=size))


def _look_up(node: Node, table: Node, indices: list[Any]) -> None:
    """A number for each expert, such as a scale."""
    places = _as_floats(indices[0])
    is_row = is_constant(table) and val(table).dim() == 1 and val(node).dtype == torch.float32
    if is_row and places is not None and val(places).dim() == 2:
        size = len(val(table))
        row = insert(node, shaped([1, size]), aten.reshape.default, table, [1, size])
        replace(node, ops.Take(x=row, places=places, size=size))


def _is_varying_fp32(x: Node) -> bool:
    return not is_constant(x) and val(x).dtype == torch.float32 and val(x).dim() > 0


def _as_floats(indices: Any) -> Node | None:
    is_cast = calls(indices, aten._to_copy.default) and val(indices).dtype == torch.long
    return indices.args[0] if is_cast and calls(indices.args[0], ops.TopPlaces) else None
