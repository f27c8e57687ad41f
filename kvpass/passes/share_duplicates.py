from torch.fx import Graph, Node

from kvpass.passes.graph import Pass, has_effect


class ShareDuplicates(Pass):
    """f(x), f(x)  ->  f(x)

    Layers repeat work on shared values, such as the rotary tables, and patterns are matched by identity.
    """

    def rewrite_graph(self, graph: Graph) -> None:
        seen: dict[tuple[object, str], Node] = {}
        for node in graph.nodes:
            if node.op == "call_function" and not has_effect(node):
                # repr tells 1 from 1.0 and True, and a node's is its unique name.
                first = seen.setdefault((node.target, repr((node.args, node.kwargs))), node)
                if first is not node:
                    node.replace_all_uses_with(first)
