from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from kvpass.kernels import ops
from kvpass.passes.formulas import insert_formula
from kvpass.passes.graph import (
    Depends,
    Pass,
    ancestors,
    arguments,
    aten,
    calls,
    depends,
    insert,
    insert_literal,
    is_constant,
    is_last_dim,
    shaped,
    val,
)
from kvpass.passes.layouts import MOVES
from kvpass.passes.recognize_pointwise import recognize_pointwise
from kvpass.passes.recognize_reductions import REDUCTIONS, recognize_reduction
from kvpass.passes.token_ids import are_token_ids
from kvpass.passes.whole_numbers import LARGEST_EXACT, WHOLE_DTYPES, Floats, as_floats, replace_with_floats
from kvpass.upstream.torch_private import named_arguments
from kvpass.weights.packed_tensor import PackedTensor

_MOST_SCATTERED = 32  # places in a run: each is a pass over it


class RecognizeRouting(Pass):
    """topk(softmax(x), k)  ->  p = softmax(x);  places = top_places(p, k);  take(p, places), long(places)

    Gives kernels to the small ops, of which routers have the most: pointwise ones, reductions, and those
    that read or write at computed places. Integers stay floats, unless an op that has no kernel reads them.
    """

    def rewrite(self, node: Node) -> None:
        if depends(node) != Depends.TOKENS or node.meta.get("val") is None:
            return  # the rest is not computed in a step
        if node.target in MOVES:
            _move(node)
        elif node.target in REDUCTIONS:
            recognize_reduction(node)
        elif calls(node, aten.index.Tensor):
            _index(node, *arguments(node))
        elif calls(node, aten.embedding.default) and not are_token_ids(node.args[1]):
            _look_up(node, *arguments(node)[:2])
        elif calls(node, aten.gather.default):
            _gather(node, *arguments(node)[:3])
        elif calls(node, aten.scatter.value, aten.scatter.src, aten.scatter_add.default):
            _scatter(node, *named_arguments(node).values())
        else:
            recognize_pointwise(node)


def _move(node: Node) -> None:
    inputs = node.all_input_nodes
    if val(node).dtype in WHOLE_DTYPES and all("bound" in n.meta for n in inputs):
        args, kwargs = map_arg((node.args, node.kwargs), lambda n: n.args[0])
        floats = insert(node, shaped(val(node).shape), node.target, *args, **kwargs)
        replace_with_floats(node, floats, max(n.meta["bound"] for n in inputs))


def _is_along_runs(x: Node, dim: int, places: Node) -> bool:
    return is_last_dim(x, dim) and val(x).dim() > 0 and val(x).shape[:-1] == val(places).shape[:-1]


def _gather(node: Node, x: Node, dim: int, index: Node) -> None:
    values, places = as_floats(x), as_floats(index)
    is_varying = not is_constant(x) and not is_constant(index)
    if values and places and is_varying and _is_along_runs(x, dim, index):
        _take(node, values.value, places.value, values.bound)


def _index(node: Node, table: Node, indices: list[Any]) -> None:
    """A number or a row for each expert, such as a scale."""
    if len(indices) != 1 or not is_constant(table) or val(indices[0]).dtype == torch.bool:
        return
    places, size = as_floats(indices[0]), len(val(table))
    is_row = val(table).dim() == 1 and val(node).dtype == torch.float32
    if places and is_row and calls(places.value, ops.TopPlaces) and val(places.value).dim() == 2:
        _take(
            node, insert(node, shaped([1, size]), aten.reshape.default, table, [1, size]), places.value, None
        )
    else:
        _look_up(node, table, indices[0], counts_back=True)


def _look_up(node: Node, table: Node, indices: Node, counts_back: bool = False) -> None:
    """If it `counts_back`, a negative index is one from the end."""
    if not is_constant(table) or any(isinstance(val(n), PackedTensor) for n in ancestors([table])):
        return
    values = Floats(table) if val(node).dtype == torch.float32 else as_floats(table)
    count, places = len(val(table)), as_floats(indices)
    if not values or not places or max(count, values.bound or 0) > LARGEST_EXACT:
        return
    at, shape = places.value, val(indices).shape
    if counts_back and not calls(at, ops.TopPlaces):
        at = insert_formula(node, ("where", ("lt", at, 0), ("add", at, count), at), shape)
    at = insert(node, shaped([*shape, 1]), aten.unsqueeze.default, at, -1)
    rows = insert(
        node, shaped([count, val(table).numel() // count]), aten.reshape.default, values.value, [count, -1]
    )
    found = insert(node, shaped([*shape, val(rows).shape[1]]), ops.LookUp(table=rows, places=at))
    replace_with_floats(
        node,
        insert(node, shaped(val(node).shape), aten.reshape.default, found, list(val(node).shape)),
        values.bound,
    )


def _take(node: Node, x: Node, places: Node, bound: float | None) -> None:
    if (bound or 0) <= LARGEST_EXACT:
        taken = insert(node, shaped(val(node).shape), ops.Take(x=x, places=places, size=val(x).shape[-1]))
        replace_with_floats(node, taken, bound)


def _scatter(node: Node, x: Node, dim: int, index: Node, written: Any) -> None:
    """One place after another, as `where(columns == place, written, x)`."""
    old, places, new = as_floats(x), as_floats(index), as_floats(written)
    if not (old and places and new and _is_along_runs(x, dim, index)):
        return
    *leading, count = val(index).shape
    bound = (old.bound or 0) + count * (new.bound or 0)
    fits = not isinstance(written, Node) or val(written).shape == val(index).shape
    is_exact = val(node).dtype == torch.float32 or (new.bound is not None and bound <= LARGEST_EXACT)
    if not (fits and is_exact and 0 < count <= _MOST_SCATTERED) or is_constant(index):
        return

    def column(value: Any, i: int) -> Any:
        is_node = isinstance(value, Node)
        return (
            insert(node, shaped([*leading, 1]), aten.slice.Tensor, value, -1, i, i + 1) if is_node else value
        )

    columns = insert_literal(node, torch.arange(val(x).shape[-1], dtype=torch.float32, device="cpu"))
    result = old.value
    for i in range(count):
        value = column(new.value, i)
        value = ("add", result, value) if calls(node, aten.scatter_add.default) else value
        value = ("ne", value, 0) if val(node).dtype == torch.bool else value
        here = "eq", columns, column(places.value, i)
        result = insert_formula(node, ("where", here, value, result), val(node).shape)
    replace_with_floats(node, result, bound)
