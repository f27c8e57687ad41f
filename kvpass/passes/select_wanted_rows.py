from torch.fx import Graph

from kvpass.kernels import ops
from kvpass.kernels.ops.recurrent import MIXERS
from kvpass.passes.graph import Pass, calls, find_input, insert, is_constant, op_of, val


class SelectWantedRows(Pass):
    """head(mlp(last attention))  ->  head(mlp(select_rows(last attention, step)))

    After the last attention or recurrence no token affects another, so a prompt needs only its last one.
    That holds already where all later attention reads the KV of earlier layers.
    """

    preserves_computation = False

    def rewrite_graph(self, graph: Graph) -> None:
        step = find_input(graph, "step")
        writer = next(node for node in reversed(graph.nodes) if calls(node, ops.StoreKV, *MIXERS))
        last = next(node for node in graph.nodes if node >= writer and calls(node, ops.Attend, *MIXERS))
        later = [node for node in graph.nodes if node > last]
        crossing = {
            n: None for node in later for n in node.all_input_nodes if n <= last and not is_constant(n)
        }
        for node in (node for node in later if calls(node, ops.Attend)):
            node.update_kwarg("on_wanted", True)
            for pooled in (step, op_of(node).keys, op_of(node).values):
                crossing.pop(pooled, None)
        for value in crossing:
            selected = insert(later[0], val(value), ops.SelectRows(x=value, step=step))
            value.replace_all_uses_with(selected, lambda user: user >= later[0])
