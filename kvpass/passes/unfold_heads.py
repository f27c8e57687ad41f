import torch
from torch import Tensor
from torch.fx import Graph, Node

from kvpass.kernels import ops
from kvpass.passes.graph import Pass, aten, calls, find_input, is_constant, shaped, val


class UnfoldHeads(Pass):
    """norm(reshape(x, [tokens * heads, size]))  ->  norm(reshape(x, [tokens, heads, size]))

    Ops on the last dimension do the same on either, but only the second has an axis that counts the tokens.
    """

    def rewrite_graph(self, graph: Graph) -> None:
        tokens = val(find_input(graph, "token_ids")).numel()
        folded = {node for node in graph.nodes if _is_folded(node, tokens)}
        while tied := {node for node in folded if not _can_unfold(node, folded)}:
            folded -= tied
        for node in folded:
            rows, size = val(node).shape
            node.meta["val"] = shaped(shape := [tokens, rows // tokens, size], val(node).dtype)
            if calls(node, aten.reshape.default):
                node.update_arg(1, shape)


def _is_folded(node: Node, tokens: int) -> bool:
    value = node.meta.get("val")
    if node.op != "call_function" or is_constant(node) or not isinstance(value, Tensor) or value.dim() != 2:
        return False
    return len(value) > tokens and len(value) % tokens == 0


def _can_unfold(node: Node, folded: set[Node]) -> bool:
    if not all(user in folded or calls(user, aten.reshape.default) for user in node.users):
        return False
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) or calls(node, ops.Activate)
    is_by_row = is_pointwise or getattr(node.target, "acts_on_runs", False)
    inputs_fit = all(n in folded or (is_constant(n) and val(n).dim() < 2) for n in node.all_input_nodes)
    return calls(node, aten.reshape.default) or (is_by_row and inputs_fit)
