import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from kvpass.kernels.ops.attention import masked_attention
from kvpass.passes.graph import FLOAT_DTYPES, Pass, arguments, aten, calls, replace, val
from kvpass.upstream.torch_private import same_sizes


class SwapAttention(Pass):
    """scaled_dot_product_attention(q, repeat(k), repeat(v), mask)  ->  masked_attention(q, k, v, mask)

    For graphs from `torch.compile`, which keep their own cache. `keep_attention_whole` must have seen the
    graph before it became ATen ops, of which torch has other ones for attention on each device and shape.
    """

    def rewrite(self, node: Node) -> None:
        if calls(node, torch.ops.kvpass.whole_attention.default):
            q, k, v, mask, causal, scale, _ = arguments(node)
            keys, values = _unrepeated(k), _unrepeated(v)
            if same_sizes(val(keys).shape[1], val(values).shape[1]):
                k, v = keys, values
            replace(node, masked_attention, q=q, k=k, v=v, mask=mask, causal=causal, scale=scale)


def _unrepeated(heads: Node) -> Node:
    """What was given to `repeat_interleave` along the heads, or to transformers' `repeat_kv`."""
    steps = [heads]
    for op in (aten.reshape.default, aten.clone.default, aten.expand.default, aten.unsqueeze.default):
        if calls(steps[-1], op):
            steps.append(arguments(steps[-1])[0])
    if len(steps) < 4 or not calls(steps[-2], aten.unsqueeze.default) or val(steps[-1]).dim() != 4:
        return heads
    (batch, _, *rest), (source_batch, kv_heads, *source_rest) = val(heads).shape, val(steps[-1]).shape
    is_repeat = (
        arguments(steps[-2])[1] in (2, -3)
        and same_sizes((batch, *rest), (source_batch, *source_rest))
        and same_sizes(val(steps[1]).shape[:2] + val(steps[1]).shape[3:], (batch, kv_heads, *rest))
    )
    return steps[-1] if is_repeat else heads


def keep_attention_whole(module: GraphModule) -> None:
    """In a graph from dynamo. A mask that differs by head, and dropout, stay on torch."""
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        # A graph may take gradients within itself.
        if (result := node.meta.get("example_value")) is not None and not result.requires_grad:
            node.target, node.kwargs = _attention, {**node.kwargs, "order": _order_in_memory(result)}
    module.recompile()


def _order_in_memory(result: Tensor) -> list[int]:
    """Later views were traced for torch's layout of the result, which has heads or tokens first."""
    is_tokens_first = result.dim() == 4 and same_sizes(result.stride(1), result.shape[3])
    return [0, 2, 1, 3] if is_tokens_first else [0, 1, 2, 3]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    order: list[int],
) -> Tensor:
    q, k, v, mask = query, key, value, attn_mask
    if q.dim() == k.dim() == v.dim() == 3 and same_sizes(q.shape[0], k.shape[0]):
        q, k, v = (x[:, None] for x in (q, k, v))
        mask = mask[:, None] if mask is not None and mask.dim() == 3 else mask
    if (
        not q.dim() == k.dim() == v.dim() == 4
        or dropout_p
        or q.dtype not in FLOAT_DTYPES
        or not isinstance(scale, float | int | None)
        or not same_sizes((q.shape[0], *k.shape[:2]), (k.shape[0], *v.shape[:2]))
        or (not enable_gqa and same_sizes(q.shape[1], 1) and not same_sizes(k.shape[1], 1))
        or (mask is not None and mask.dim() > 2 and not same_sizes(mask.shape[-3], 1))
    ):
        settings = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, **settings)  # type: ignore[arg-type]
    if torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = (x.to(dtype) for x in (q, k, v))
        mask = mask.to(dtype) if mask is not None and mask.is_floating_point() else mask
    result: Tensor = _whole_attention(q, k, v, mask, is_causal, scale, order)
    return result if query.dim() == 4 else result[:, 0]


@torch.library.custom_op("kvpass::whole_attention", mutates_args=())
def _whole_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, order: list[int]
) -> Tensor:
    return _result(q, k, v, mask, causal, scale, order).copy_(masked_attention(q, k, v, mask, causal, scale))


@_whole_attention.register_fake
def _result(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, order: list[int]
) -> Tensor:
    shape = *q.shape[:3], v.shape[3]
    return q.new_empty([shape[dim] for dim in order]).permute(order)
