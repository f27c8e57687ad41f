from typing import Any

import torch
from torch.fx import Node

from kvpass.passes.graph import (
    Pass,
    arguments,
    aten,
    calls,
    evaluate,
    insert,
    is_constant,
    replace,
    shaped,
    val,
)
from kvpass.passes.token_ids import are_token_ids, vocabulary


class LookUpFirst(Pass):
    """embedding(table, where(mask, pad, ids))  ->  where(mask, table[pad], embedding(table, ids))

    Multimodal models replace the ids that stand for an image. Only by the ids themselves can a table be
    read in every form: packed, or from its file.
    """

    def rewrite(self, node: Node) -> None:
        if not calls(node, aten.embedding.default) or is_constant(node):
            return
        table, indices, *_ = arguments(node)
        if (
            not is_constant(table)
            or not (choice := _choice(indices))
            or len(val(table)) < vocabulary(node.graph)
        ):
            return
        mask, *sides = choice
        if not all(_is_one_number(side) or _are_ids_for(side, indices) for side in sides):
            return

        def rows(side: Any) -> Node:
            if are_token_ids(side):
                return insert(node, val(node), aten.embedding.default, table, side)
            # As a view: any other op would widen the whole table first.
            row = int(evaluate(side)) if isinstance(side, Node) else side
            return insert(node, shaped([1, val(node).shape[-1]]), aten.slice.Tensor, table, 0, row, row + 1)

        mask = insert(node, val(mask)[..., None], aten.unsqueeze.default, mask, -1)
        replace(node, aten.where.self, mask, *map(rows, sides))


def _choice(node: Any) -> tuple[Any, ...] | None:
    """A mask, the values where it is set, and the others."""
    if calls(node, aten.where.self):
        return node.args
    if calls(node, aten.masked_fill.Scalar, aten.masked_fill.Tensor):
        return node.args[1], node.args[2], node.args[0]
    if calls(node, aten.index_put.default) and len(node.args[1]) == 1 and not any(node.args[3:]):
        [mask] = node.args[1]
        is_mask = val(mask).dtype == torch.bool and val(mask).shape == val(node).shape
        return (mask, node.args[2], node.args[0]) if is_mask and _is_one_number(node.args[2]) else None
    return None


def _is_one_number(value: Any) -> bool:
    return isinstance(value, int) or (
        is_constant(value) and val(value).dtype == torch.long and not val(value).dim()
    )


def _are_ids_for(value: Any, indices: Node) -> bool:
    return are_token_ids(value) and val(value).shape == val(indices).shape
