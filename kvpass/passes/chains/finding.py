"""Walks a graph, and ends a chain where torch needs its results."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from kvpass.kernels import ops
from kvpass.kernels.program import WIDEST_NORM, Program
from kvpass.passes.chains.builder import ChainBuilder
from kvpass.passes.chains.small_ops import can_read, read, small_op
from kvpass.passes.graph import FLOAT_DTYPES, arguments, aten, calls, op_of, val
from kvpass.passes.keep_layouts import laid_out
from kvpass.upstream.torch_private import OpOverload, same_sizes


def chain_row_ops(
    graph: Graph,
    device: Any,
    make_program: Callable[[], Program],
    readable: Callable[..., Any],
    small_ops: bool,
) -> None:
    """`readable` is given each linear's parameters, and may return copies."""
    chain: ChainBuilder | None = None
    for node in list(graph.nodes):
        has_kernel = _has_kernel(node, device)
        if chain and not (_fits(chain, node) if has_kernel else _takes_or_passes(chain, node)):
            chain.emit(node, make_program)
            chain = None
        if has_kernel:
            chain = chain or ChainBuilder(node, small_ops)
            chain.add(node, _located(chain, node, readable))
    for node in reversed(graph.nodes):  # the views that chains look through
        if not node.users and _is_a_view(node):
            graph.erase_node(node)


def _has_kernel(node: Node, device: Any) -> bool:
    if not calls(node, ops.Linear, ops.GatedLinear, ops.Norm):
        return False
    op, operands = op_of(node), [val(operand) for operand in (node, *node.all_input_nodes)]
    # A graph on a GPU may do some of its work on the CPU.
    if val(op.x).device != device:
        return False
    if any(operand.dtype not in FLOAT_DTYPES or same_sizes(operand.numel(), 0) for operand in operands):
        return False
    if isinstance(op, ops.Norm):
        return isinstance(op.size, int) and op.size <= WIDEST_NORM
    # A copy along the rows of a matrix that the graph computes would be made again on every call.
    return all(_is_a_parameter(m) or same_sizes(val(m).stride(1), 1) for m in op.weights)


def _is_a_parameter(matrix: Node) -> bool:
    while calls(matrix, aten.permute.default, aten.slice.Tensor):
        matrix = arguments(matrix)[0]
    return matrix.op == "placeholder"


def _fits(chain: ChainBuilder, node: Node) -> bool:
    """Whether it has the chain's rows, and reads its results only as activations."""
    op: ops.Norm | ops.Linear = op_of(node)
    constants = [op.bias, *([op.weight] if isinstance(op, ops.Norm) else op.weights)]
    if any(map(chain.computes, constants)):
        return False
    activations = [op.x, *filter(None, [getattr(op, "residual", None)])]
    if _is_by_rows(chain, node):
        return all(x in chain.members or not chain.computes(x) or can_read(chain, x) for x in activations)
    return isinstance(op, ops.Norm) and can_read(chain, op.x) and val(node).dim() > 1


def _is_by_rows(chain: ChainBuilder, node: Node) -> bool:
    """Else it has several rows of its own in each of the chain's, as a norm of each head has."""
    rows = val(node).shape[:-1]
    if same_sizes(rows, chain.rows):
        return True
    return (
        chain.columns is not None and chain.columns.has_rows(node) and len(rows) > 0 and rows[1:].numel() == 1
    )


def _located(chain: ChainBuilder, node: Node, readable: Callable[..., Any]) -> ops.Op:
    op = op_of(node)
    if isinstance(op, ops.Linear):
        reader = readable if all(map(_is_a_parameter, op.weights)) else _along_rows
        op = ops.changed(op, weights=chain.matrices(reader, op.weights))
    if not _is_by_rows(chain, node):
        op = ops.changed(op, x=read(chain, op.x))
    return op.map(Node, lambda x: read(chain, x) if x in chain.deferred else chain.whole(x))


def _takes_or_passes(chain: ChainBuilder, node: Node) -> bool:
    """Whether the chain can go on after a node that is no linear or norm."""
    if not any(map(chain.computes, node.all_input_nodes)):
        is_size = isinstance(node.meta.get("val"), torch.SymInt)
        return (
            is_size or calls(node, laid_out) or (isinstance(node.target, OpOverload) and not node.is_impure())
        )
    if chain.columns is None:
        return False
    if op := small_op(chain, node):
        chain.add(node, op)
    elif _is_a_view(node) or calls(node, laid_out) or chain.columns.only_moves(node):
        chain.deferred[node] = None
    return chain.computes(node)


def _is_a_view(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.is_view


def _along_rows(matrices: list[Any]) -> list[Any]:
    return [matrix.contiguous() for matrix in matrices]
