from torch.fx import Graph

from kvpass.kernels import ops
from kvpass.kernels.ops.recurrent import MIXERS, CausalConv
from kvpass.passes.graph import (
    Pass,
    calls,
    find_input,
    insert_input,
    is_constant,
    match,
    op_of,
    replace,
    shaped,
)


class InjectStates(Pass):
    """activate(causal_conv(x)), delta_rule(q, k, v)  ->  causal_conv(x, activation, pool, step), ...

    With their states in a pool, recurrent layers serve any mix of sequences, as paged attention does.
    """

    preserves_computation = False

    def rewrite_graph(self, graph: Graph) -> None:
        step = find_input(graph, "step")
        mixers = [node for node in graph.nodes if calls(node, *MIXERS) and not is_constant(node)]
        for layer, node in enumerate(mixers):
            op = op_of(node)
            op = ops.changed(
                op, state=insert_input(graph, f"state.{layer}", shaped([0, *op.shape])), step=step
            )
            [user, *others] = node.users
            if isinstance(op, CausalConv) and not others and (activate := match(user, ops.Activate)):
                node, op = user, ops.changed(op, activation=activate.activation)
            replace(node, op)
