from typing import Any

import torch
from torch.fx import Graph, Node

from kvpass.errors import Unsupported
from kvpass.kernels import ops
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.passes.attention.columns import origins_of
from kvpass.passes.captured_ops import CausalAttention
from kvpass.passes.graph import Pass, aten, insert, insert_input, is_constant, op_of, replace, shaped, val
from kvpass.passes.layouts import width


class InjectPagedAttention(Pass):
    """causal_attention(q, k, v)  ->  store_kv(k, v, pool, step); attend(q, pool, step)

    Attention is the only op through which tokens meet, so with it paged, the graph serves any mix of
    sequences. Each layer's pool and the step become inputs. Layers that read the same keys and values share
    the first one's pool.
    """

    preserves_computation = False

    def rewrite_graph(self, graph: Graph) -> None:
        step = insert_input(graph, "step")
        stores: dict[object, ops.StoreKV] = {}
        for node in graph.find_nodes(op="call_function", target=CausalAttention):
            op: CausalAttention = op_of(node)
            contents = _identity(op.k), _identity(op.v), op.kv_heads, op.kv_dtype, op.window
            if contents not in stores:
                stores[contents] = _store(graph, op, len(stores), step)
                insert(node, None, stores[contents])
            keys, values = stores[contents].keys, stores[contents].values
            attend = ops.Attend(q=op.q, keys=keys, values=values, step=step, scale=op.scale, window=op.window)
            attend = ops.changed(attend, softcap=op.softcap, round_inputs=op.kv_dtype != torch.float32)
            heads = width(op.q) // val(keys).shape[2]
            slopes, sinks = (x and _row_of_heads(node, x, heads) for x in (op.slopes, op.sinks))
            kinds: dict[str, Any] = {
                "chunked": op.chunked,
                "value_q": op.value_q,
                "slopes": slopes,
                "sinks": sinks,
            }
            # Only those in use, as an op's arguments are in the plan's text, and so in the KV's fingerprint.
            replace(node, ops.changed(attend, **{name: value for name, value in kinds.items() if value}))


def _identity(flat: Node) -> object:
    sources, columns = origins_of(flat)
    return *sources, columns.tobytes()


def _store(graph: Graph, op: CausalAttention, layer: int, step: Node) -> ops.StoreKV:
    heads, dtype = op.kv_heads, op.kv_dtype
    keys = insert_input(graph, f"keys.{layer}", shaped([0, heads, width(op.k) // heads, BLOCK_SIZE], dtype))
    values = insert_input(
        graph, f"values.{layer}", shaped([0, heads, BLOCK_SIZE, width(op.v) // heads], dtype)
    )
    return ops.StoreKV(k=op.k, v=op.v, keys=keys, values=values, step=step)


def _row_of_heads(before: Node, constant: Node, heads: int) -> Node:
    if not is_constant(constant) or val(constant).numel() != heads:
        raise Unsupported("its attention has sinks or slopes that are not one constant for each head")
    row = insert(before, shaped([1, heads]), aten.reshape.default, constant, [1, heads])
    return insert(before, shaped([1, heads]), aten._to_copy.default, row, dtype=torch.float32)
