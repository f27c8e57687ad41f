from torch.fx import Node

from kvpass.passes.captured_ops import CausalAttention
from kvpass.passes.graph import Pass, match


class LimitLength(Pass):
    """Where attention is plain only up to some length, that becomes the graph's `stable_length`."""

    def rewrite(self, node: Node) -> None:
        if (op := match(node, CausalAttention)) and op.longest:
            meta = node.graph.output_node().meta
            meta |= {
                "stable_length": min(op.longest, meta.get("stable_length", op.longest)),
                "switches_once": False,
            }
