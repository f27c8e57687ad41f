import torch
from torch.fx import Graph

from kvpass.kernels import ops
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.passes.captured_ops import CausalAttention
from kvpass.passes.graph import Pass, insert, insert_input, op_of, replace, shaped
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
            replace(node, ops.changed(attend, softcap=op.softcap, round_inputs=dtype != torch.float32))
