from torch.fx import Graph

from kvpass.kernels import ops
from kvpass.kernels.ops.recurrent import MIXERS
from kvpass.passes.graph import Pass, calls, find_input, insert, is_constant, val


class SelectWantedRows(Pass):
    """head(mlp(last attention))  ->  head(mlp(select_rows(last attention, step)))

    After the last attention or recurrence no token affects another, so a prompt needs only its last one.
    """

    preserves_computation = False

    def rewrite_graph(self, graph: Graph) -> None:
        step = find_input(graph, "step")
        last = next(node for node in reversed(graph.nodes) if calls(node, ops.Attend, *MIXERS))
        later = [node for node in graph.nodes if node > last]
        crossing = {
            n: None for node in later for n in node.all_input_nodes if n <= last and not is_constant(n)
        }
        for value in crossing:
            selected = insert(later[0], val(value), ops.SelectRows(x=value, step=step))
            value.replace_all_uses_with(selected, lambda user: user >= later[0])
