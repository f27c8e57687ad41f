import torch
from torch.fx import Graph, Node

from kvpass.errors import Unsupported
from kvpass.kernels import ops
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.passes.captured_ops import CausalAttention
from kvpass.passes.graph import Pass, aten, insert, insert_input, is_constant, op_of, replace, shaped, val
from kvpass.passes.layouts import width


class InjectPagedAttention(Pass):
    """causal_attention(q, k, v)  ->  store_kv(k, v, pool, step); attend(q, pool, step)

    Attention is the only op through which tokens meet, so with it paged, the graph serves any mix of
    sequences. Each layer's pool and the step become inputs.
    """

    preserves_computation = False

    def rewrite_graph(self, graph: Graph) -> None:
        step = insert_input(graph, "step")
        for layer, node in enumerate(graph.find_nodes(op="call_function", target=CausalAttention)):
            op: CausalAttention = op_of(node)
            kv_heads, dtype = op.kv_heads, op.kv_dtype
            key_size, value_size = width(op.k) // kv_heads, width(op.v) // kv_heads
            keys = insert_input(graph, f"keys.{layer}", shaped([0, kv_heads, key_size, BLOCK_SIZE], dtype))
            values = insert_input(
                graph, f"values.{layer}", shaped([0, kv_heads, BLOCK_SIZE, value_size], dtype)
            )

            insert(node, None, ops.StoreKV(k=op.k, v=op.v, keys=keys, values=values, step=step))
            attend = ops.Attend(q=op.q, keys=keys, values=values, step=step, scale=op.scale, window=op.window)
            attend = ops.changed(attend, softcap=op.softcap, round_inputs=dtype != torch.float32)
            if op.chunked:
                attend = ops.changed(attend, chunked=True)
            for name in ("slopes", "sinks"):
                if (constant := getattr(op, name)) is not None:
                    row = _row_of_heads(node, constant, width(op.q) // key_size)
                    attend = ops.changed(attend, **{name: row})
            replace(node, attend)


def _row_of_heads(before: Node, constant: Node, heads: int) -> Node:
    if not is_constant(constant) or val(constant).numel() != heads:
        raise Unsupported("its attention has sinks or slopes that are not one constant for each head")
    row = insert(before, shaped([1, heads]), aten.reshape.default, constant, [1, heads])
    return insert(before, shaped([1, heads]), aten._to_copy.default, row, dtype=torch.float32)
