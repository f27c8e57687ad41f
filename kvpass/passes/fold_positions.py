import numpy as np
import torch
from torch.fx import Graph, Node

from kvpass.kernels import ops
from kvpass.passes.graph import Depends, Pass, depends, find_input, insert, insert_input, shaped, val
from kvpass.passes.layouts import insert_columns, width


class FoldPositions(Pass):
    """cos(positions * frequencies)  ->  embedding(position_table, positions)

    Whatever depends on position alone is computed once for each position, not in every step. The
    graph gains a second output: the table's rows for the positions given.
    """

    preserves_computation = False

    def rewrite_graph(self, graph: Graph) -> None:
        folded = [node for node in graph.nodes if _is_worth_folding(node)]
        output = graph.output_node()
        if not folded:
            output.args = ((output.args[0], None),)
            return
        total = sum(map(width, folded))
        table = insert_input(graph, "position_table", shaped([0, total]))
        first = next(node for node in graph.nodes if node.op != "placeholder")
        result = shaped([len(val(folded[0])), total])
        rows = insert(first, result, ops.Embedding(table=table, indices=find_input(graph, "positions")))
        start = 0
        for node in folded:
            looked_up = insert_columns(first, [rows], np.arange(start, start + width(node)))
            node.replace_all_uses_with(looked_up, _reads_tokens)
            start += width(node)
        output.args = ((output.args[0], insert_columns(output, folded, np.arange(total))),)


def _reads_tokens(node: Node) -> bool:
    return depends(node) == Depends.TOKENS


def _is_worth_folding(node: Node) -> bool:
    is_flat_fp32 = getattr(node.meta.get("val"), "dtype", None) == torch.float32
    return depends(node) == Depends.POSITION and is_flat_fp32 and any(map(_reads_tokens, node.users))
