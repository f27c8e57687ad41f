"""What a captured graph shows of its token ids."""

from typing import Any

from torch.fx import Graph, Node

from kvpass.passes.graph import Depends, arguments, aten, calls, depends, val


def are_token_ids(value: Any) -> bool:
    while calls(value, aten.reshape.default, aten.clone.default, aten.unsqueeze.default):
        value = value.args[0]
    return isinstance(value, Node) and value.op == "placeholder" and depends(value) == Depends.TOKENS


def vocabulary(graph: Graph) -> int:
    """How many ids the decoder will take, or 0 if no table shows it."""
    nodes = graph.find_nodes(op="call_function", target=aten.embedding.default)
    lookups = [arguments(node)[:2] for node in nodes if depends(node) == Depends.TOKENS]
    direct = [table for table, indices in lookups if are_token_ids(indices)]
    return min((len(val(table)) for table in direct or [table for table, _ in lookups[:1]]), default=0)
