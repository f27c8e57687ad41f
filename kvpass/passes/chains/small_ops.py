"""What joins a chain whose rows are a batch's: arithmetic, a cache's update, and one token's attention."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node

from kvpass.kernels import ops
from kvpass.kernels.chain import Heads, Result, Value
from kvpass.kernels.ops.attention import masked_attention
from kvpass.kernels.ops.dense_attention import AppendRow, DenseAttend, WriteRow
from kvpass.passes.chains.builder import ChainBuilder
from kvpass.passes.graph import FLOAT_DTYPES, arguments, aten, calls, op_of, val
from kvpass.passes.keep_layouts import laid_out
from kvpass.upstream.torch_private import same_sizes, with_real_tensors

_ARITHMETIC = {aten.add.Tensor: "add", aten.sub.Tensor: "sub", aten.mul.Tensor: "mul", aten.div.Tensor: "div"}


def small_op(chain: ChainBuilder, node: Node) -> ops.Op | None:
    """The node as the chain's next op, if it can be that."""
    if not isinstance(result := node.meta.get("val"), Tensor) or same_sizes(result.numel(), 0):
        return None
    target, given = cast(Any, node.target), cast(Any, node.kwargs)
    if calls(node, *_ARITHMETIC) and not node.kwargs:
        return _arithmetic(chain, node, _ARITHMETIC[target], *node.args)
    if calls(node, aten.neg.default):
        return _arithmetic(chain, node, "mul", node.args[0], -1)
    if calls(node, ops.Activate) and val(node).dim() > 1 and can_read(chain, x := op_of(node).x):
        return ops.changed(op_of(node), x=read(chain, x))
    if calls(node, aten.cat.default) and len(node.args) == 2 and len(parts := arguments(node)[0]) == 2:
        is_alike = node.args[1] in (2, -2) and val(parts[0]).dtype == val(node).dtype
        if is_alike and _is_a_cache(chain, parts[0]) and _is_one_token(chain, parts[1]):
            return AppendRow(x=read(chain, parts[1]), past=chain.heads(parts[0]))
    if calls(node, aten.index_copy_.default):
        return _write(chain, node, *arguments(node))
    return _attention(chain, node, **given) if calls(node, masked_attention) else None


def can_read(chain: ChainBuilder, node: Any) -> bool:
    if chain.columns is None or not chain.columns.has_rows(node):
        return False
    if node in chain.members:
        return not calls(node, aten.cat.default, aten.index_copy_.default)
    sources = [source for source in node.all_input_nodes if chain.computes(source)]
    return not sources or (chain.columns.only_moves(node) and all(can_read(chain, own) for own in sources))


def read(chain: ChainBuilder, node: Node) -> Value:
    assert chain.columns is not None
    return chain.at(chain.columns.of_rows(node))


def _arithmetic(chain: ChainBuilder, node: Node, operation: str, *operands: Any) -> ops.Op | None:
    if (columns := chain.columns) is None or not columns.has_rows(node) or val(node).dim() < 2:
        return None
    found: list[Any] = []
    for operand in operands:
        if type(operand) in (int, float):
            found.append(float(operand))
        elif can_read(chain, operand) and val(operand).dim() == val(node).dim():
            found.append(columns.of_rows(operand))
        elif columns.is_fixed(operand) and not chain.computes(operand) and _is_for_all_rows(operand, node):
            found.append(columns.of_constant(operand))
        else:
            return None
    shape, sources, terms = (1, *val(node).shape[1:]), list[Value](), list[list[Any]]()
    for operand in found:
        if isinstance(operand, float):
            terms.append(["number", operand])
            continue
        with with_real_tensors():
            operand = operand.expand(shape)
        terms.append(["read", len(sources), 0, operand.numel(), 0, 1])
        sources.append(chain.at(operand))
    return ops.Pointwise(
        sources=sources, terms=[*terms, [operation, 0, 1]], outputs=val(node).shape[1:].numel()
    )


def _is_for_all_rows(operand: Node, result: Node) -> bool:
    return val(operand).dim() < val(result).dim() or val(operand).shape[0] == 1


def _is_one_token(chain: ChainBuilder, node: Node) -> bool:
    """[batch, heads, 1, size]"""
    return can_read(chain, node) and val(node).dim() == 4 and val(node).shape[2] == 1


def _is_a_cache(chain: ChainBuilder, node: Node) -> bool:
    shape = val(node).shape
    if chain.computes(node) or len(shape) != 4 or val(node).dtype not in FLOAT_DTYPES:
        return False
    is_fixed = type(shape[1]) is type(shape[3]) is int
    return is_fixed and same_sizes(shape[0], chain.rows[0]) and not same_sizes(val(node).numel(), 0)


def _write(chain: ChainBuilder, node: Node, cache: Node, dim: int, index: Node, new: Node) -> ops.Op | None:
    # Another reader might be put off until after the write.
    is_alone = all(user is node or not isinstance(user.meta.get("val"), Tensor) for user in cache.users)
    if not (dim in (2, -2) and is_alone and _is_a_cache(chain, cache) and _is_one_token(chain, new)):
        return None
    if chain.computes(index) or not val(cache).is_contiguous() or cache.op != "placeholder":
        return None
    return WriteRow(x=read(chain, new), cache=chain.heads(cache), place=chain.computed(_place, index, cache))


def _attention(
    chain: ChainBuilder,
    node: Node,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    causal: bool,
    scale: float | None,
) -> ops.Op | None:
    keys, values = _cache_behind(chain, k), _cache_behind(chain, v)
    if causal or not (keys and values and _is_one_token(chain, q) and val(k).dtype == val(v).dtype):
        return None
    if mask is not None and (chain.computes(mask) or not same_sizes(val(mask).shape[-1], val(k).shape[2])):
        return None
    k_value, v_value = (_heads(chain, cache) for cache in (keys, values))
    scale = val(q).shape[3] ** -0.5 if scale is None else scale
    bias = None if mask is None else chain.computed(_bias, mask)
    return DenseAttend(
        q=read(chain, q), k=k_value, v=v_value, kv_heads=val(k).shape[1], scale=scale, bias=bias
    )


def _cache_behind(chain: ChainBuilder, node: Node) -> Node | None:
    """An input, or the chain's own update of one."""
    node = arguments(node)[0] if calls(node, laid_out) and chain.computes(node) else node
    is_updated = node in chain.members and calls(node, aten.cat.default, aten.index_copy_.default)
    return node if is_updated or _is_a_cache(chain, node) else None


def _heads(chain: ChainBuilder, node: Node) -> Heads | Result:
    if node in chain.members and calls(node, aten.cat.default):
        return Result(chain.members[node])
    return chain.heads(arguments(node)[0] if node in chain.members else node)


def _place(index: Tensor, cache: Tensor) -> Tensor:
    if not 0 <= (place := int(index)) < cache.shape[2]:
        raise IndexError(
            f"index_copy_(): index {place} is out of bounds for dimension 2 with size {cache.shape[2]}"
        )
    return index.view(1, 1)


def _bias(mask: Tensor) -> Tensor:
    return (torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask).reshape(-1, 1)
