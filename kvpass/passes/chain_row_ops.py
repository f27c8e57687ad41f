import operator
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from kvpass.kernels import ops
from kvpass.kernels.program import WIDEST_NORM
from kvpass.kernels.single_ops import ChainedOp, Value
from kvpass.passes.graph import FLOAT_DTYPES, arguments, aten, calls, op_of, val
from kvpass.upstream.torch_private import OpOverload, same_sizes


def chain_row_ops(graph: Graph, device: Any, run: Callable[..., Any], readable: Callable[..., Any]) -> None:
    """norm(linear(x)), linear(x)  ->  run(chain, [x, ...])

    For graphs from `torch.compile`. All between two attentions then takes one call into the kernels, and what
    it passes on stays in fp32. `readable` is given each linear's parameters, and may return copies.
    """
    members: dict[Node, None] = {}
    for node in list(graph.nodes):
        joins = _has_kernel(node, device)
        if members and (not _fits(node, members) if joins else _must_follow(node, members)):
            _replace(list(members), node, run, readable)
            members = {}
        if joins:
            members[node] = None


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


def _fits(node: Node, members: dict[Node, None]) -> bool:
    """Whether it has the chain's rows, and reads its results only as activations."""
    op: ops.Norm | ops.Linear = op_of(node)
    constants = [op.bias, *([op.weight] if isinstance(op, ops.Norm) else op.weights)]
    has_rows = same_sizes(val(node).shape[:-1], val(next(iter(members))).shape[:-1])
    return has_rows and members.keys().isdisjoint(constants)


def _must_follow(node: Node, members: dict[Node, None]) -> bool:
    may_write = not isinstance(node.target, OpOverload) or node.is_impure()
    return may_write or not members.keys().isdisjoint(node.all_input_nodes)


def _replace(
    members: list[Node], before: Node, run: Callable[..., Any], readable: Callable[..., Any]
) -> None:
    graph, chained = before.graph, []
    inputs: list[Node] = []
    values = {member: Value(index, is_result=True) for index, member in enumerate(members)}

    def value_of(node: Node) -> Value:
        if node not in values:
            values[node] = Value(len(inputs), is_result=False)
            inputs.append(node)
        return values[node]

    with graph.inserting_before(before):
        for member in members:
            if isinstance(op := op_of(member), ops.Linear):
                read = readable if all(map(_is_a_parameter, op.weights)) else _along_rows
                op = ops.changed(op, weights=graph.call_function(read, (op.weights,)))  # type: ignore[arg-type]
            is_returned = any(user not in members for user in member.users)
            width = size if isinstance(size := val(member).shape[-1], int) else None
            chained.append(ChainedOp(op.map(Node, value_of), width, val(member).dtype, is_returned))
        results = graph.call_function(_bound(run, chained), (inputs,))
        for index, member in enumerate(members):
            if chained[index].is_returned:
                member.replace_all_uses_with(
                    result := graph.call_function(operator.getitem, (results, index))
                )
                result.meta = member.meta
    for member in reversed(members):
        graph.erase_node(member)


def _along_rows(matrices: list[Any]) -> list[Any]:
    return [matrix.contiguous() for matrix in matrices]


def _bound(run: Callable[..., Any], chain: list[ChainedOp]) -> Callable[..., Any]:
    def run_chain(inputs: list[Any]) -> Any:
        return run(chain, inputs)

    return run_chain
