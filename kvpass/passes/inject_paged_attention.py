import torch
from torch.fx import Graph

from kvpass.kernels import reference
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.passes.captured_attention import causal_attention
from kvpass.passes.graph import Pass, insert, insert_input, keywords, replace, shaped
from kvpass.passes.layouts import width


class InjectPagedAttention(Pass):
    """causal_attention(q, k, v)  ->  store_kv(k, v, pool, step); attend(q, pool, step)

    Attention is the only op through which tokens meet, so with it paged, the graph serves any mix of
    sequences. Each layer's pool and the step become inputs.
    """

    preserves_computation = False

    def rewrite_graph(self, graph: Graph) -> None:
        step = insert_input(graph, "step")
        for layer, node in enumerate(graph.find_nodes(op="call_function", target=causal_attention)):
            given = keywords(node)
            kv_heads, dtype = given["kv_heads"], given["kv_dtype"]
            key_size, value_size = width(given["k"]) // kv_heads, width(given["v"]) // kv_heads
            keys = insert_input(graph, f"keys.{layer}", shaped([0, kv_heads, key_size, BLOCK_SIZE], dtype))
            values = insert_input(
                graph, f"values.{layer}", shaped([0, kv_heads, BLOCK_SIZE, value_size], dtype)
            )

            paged = {"keys": keys, "values": values, "step": step}
            insert(node, None, reference.store_kv, k=given["k"], v=given["v"], **paged)
            scoring = {name: given[name] for name in ("scale", "window", "softcap")}
            replace(
                node, reference.attend, q=given["q"], **paged, **scoring, round_inputs=dtype != torch.float32
            )
