import torch
from torch.fx import Node

from kvpass.passes.graph import (
    Pass,
    arguments,
    aten,
    calls,
    evaluate,
    find_input,
    insert,
    is_constant,
    is_last_dim,
    shaped,
    val,
)


class SpreadConstants(Pass):
    """cat([x, the same row for each token], -1)  ->  cat([x, embedding(row, 0 * positions)], -1)

    The constant has as many rows as there were tokens in the recording, and the lookup has any number.
    """

    def rewrite(self, node: Node) -> None:
        if not calls(node, aten.cat.default) or is_constant(node) or len(node.args) < 2:
            return
        (parts, dim), positions = arguments(node), find_input(node.graph, "positions")
        if not is_last_dim(node, dim) or val(node).shape[:-1] != val(positions).shape:
            return
        for part in dict.fromkeys(filter(is_constant, parts)):
            rows = evaluate(part)
            if torch.equal(rows, rows[:, :1].expand_as(rows)):
                row = insert(node, shaped([1, rows.shape[2]], val(part).dtype), aten.select.int, part, 1, 0)
                zeros = insert(node, val(positions), aten.mul.Tensor, positions, 0)
                node.replace_input_with(part, insert(node, val(part), aten.embedding.default, row, zeros))
