import operator

from torch.fx import Node

from kvpass.kernels import reference
from kvpass.passes.graph import FLOAT_DTYPES, Pass, arguments, aten, calls, replace, val
from kvpass.torch_private import named_arguments, same_sizes


class SwapAttention(Pass):
    """scaled_dot_product_attention(q, k, v, mask)  ->  masked_attention(q, k, v, mask)

    For graphs from `torch.compile`, which keep their own cache. A mask that differs by head stays on torch.
    """

    def rewrite(self, node: Node) -> None:
        if not calls(node, operator.getitem) or not node.users:
            return
        attention, output = arguments(node)
        if output != 0 or not calls(attention, aten._scaled_dot_product_flash_attention_for_cpu.default):
            return
        named = named_arguments(attention)
        mask = named["attn_mask"]
        shared_by_heads = mask is None or val(mask).dim() == 2 or same_sizes(val(mask).shape[1], 1)
        if shared_by_heads and not named["dropout_p"] and val(node).dtype in FLOAT_DTYPES:
            q, k, v = named["query"], named["key"], named["value"]
            options = {"mask": mask, "causal": named["is_causal"], "scale": named["scale"]}
            replace(node, reference.masked_attention, q=q, k=k, v=v, **options)
            # torch counts this op as random, so it would be kept, and run, even with no users.
            if not any(output.users for output in attention.users):
                for unused in [*attention.users, attention]:
                    node.graph.erase_node(unused)
