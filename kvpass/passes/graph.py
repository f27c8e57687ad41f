"""The base of every pass, and the questions that passes ask of a node.

Each node's `meta["val"]` is a tensor of its shape and dtype. Only a weight's holds real values.
"""

from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from typing import Any

import torch
from optimum.fx.optimization import Transformation
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from kvpass.kernels import constants, ops
from kvpass.kernels.interpreter import call
from kvpass.kernels.plan import Kind
from kvpass.upstream.torch_private import same_sizes

aten = torch.ops.aten
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Depends(IntEnum):
    """What a value is a function of. An op depends on the most that its inputs do."""

    WEIGHTS = 0
    POSITION = 1
    TOKENS = 2


class Pass(Transformation):
    """Offers every node to `rewrite`, in order, and then drops the nodes that nothing uses."""

    preserves_computation = True  # for optimum: the graph keeps its inputs and its results

    def transform(self, graph_module: GraphModule) -> GraphModule:
        graph = graph_module.graph
        for node in graph.nodes:
            _note_dependence(node)
        self.rewrite_graph(graph)
        for node in reversed(graph.nodes):
            if not node.users and not has_effect(node):
                graph.erase_node(node)
        return graph_module

    def rewrite_graph(self, graph: Graph) -> None:
        for node in list(graph.nodes):
            if node.op == "call_function":
                self.rewrite(node)

    def rewrite(self, node: Node) -> None:
        raise NotImplementedError


def _note_dependence(node: Node) -> None:
    if node.op != "placeholder":
        node.meta["depends"] = max(map(depends, node.all_input_nodes), default=Depends.WEIGHTS)


def has_effect(node: Node) -> bool:
    return node.target in (ops.StoreKV, constants.guard) or node.is_impure()


def depends(node: Node) -> Depends:
    return node.meta["depends"]


def is_constant(value: Any) -> bool:
    return isinstance(value, Node) and depends(value) == Depends.WEIGHTS


def calls(value: Any, *targets: Any) -> bool:
    return isinstance(value, Node) and value.op == "call_function" and value.target in targets


def match(value: Any, kind: type[Kind]) -> Kind | None:
    """The op that a node calls, if it is of just this kind. Its operands are nodes."""
    return op_of(value) if calls(value, kind) else None


def op_of(node: Node) -> Any:
    """Of any kind, and None if it is not in the op set."""
    kind: Any = node.target
    return kind(**node.kwargs) if isinstance(kind, type) and issubclass(kind, ops.Op) else None


def val(node: Node) -> Tensor:
    return node.meta["val"]


def arguments(node: Node) -> Any:
    """A call's positional arguments, typed loosely enough to match on."""
    return node.args


def same_shape_and_dtype(first: Node, second: Node) -> bool:
    return val(first).dtype == val(second).dtype and same_sizes(val(first).shape, val(second).shape)


def is_last_dim(node: Node, dim: int) -> bool:
    return dim in (-1, val(node).dim() - 1)


def both_orders(node: Node) -> Iterator[tuple[Any, Any]]:
    """The operands of a commutative op, each way round. Nothing if it has an `alpha`."""
    if node.kwargs.get("alpha", 1) == 1 and len(node.args) == 2:
        yield node.args[0], node.args[1]
        yield node.args[1], node.args[0]


def shaped(shape: Iterable[int], dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def insert(before: Node, result: Any, target: Any, /, *args: Any, **kwargs: Any) -> Node:
    """Adds an op, or a call of a function, whose value looks like `result`."""
    if isinstance(target, ops.Op):
        target, kwargs = type(target), vars(target)
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta["val"] = result
    if "module" in before.meta:
        node.meta["module"] = before.meta["module"]
    _note_dependence(node)
    return node


def insert_op(before: Node, op: ops.Op) -> Node:
    """Adds an op on `x`, whose fp32 value follows from its shape rule."""
    like = op.map(Node, val)
    return insert(before, shaped([*vars(like)["x"].shape[:-1], like.out_width()]), op)


def replace(old: Node, target: ops.Op | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Node:
    new = insert(old, old.meta.get("val"), target, *args, **kwargs)
    old.replace_all_uses_with(new)
    return new


def insert_literal(before: Node, tensor: Tensor) -> Node:
    values = {"values": tensor.flatten().tolist(), "shape": list(tensor.shape), "dtype": tensor.dtype}
    return insert(
        before, shaped(tensor.shape, tensor.dtype), constants.literal, **values, device=tensor.device
    )


def insert_input(graph: Graph, role: str, result: Any = None, depends_on: Depends = Depends.TOKENS) -> Node:
    """Adds a placeholder after the others. `role` is a weight's name, or what the runtime binds."""
    inputs = graph.find_nodes(op="placeholder")
    with graph.inserting_after(inputs[-1]) if inputs else graph.inserting_before(None):
        node = graph.placeholder(role.replace(".", "_"))
    node.target = node.name
    node.meta |= {"role": role, "val": result, "depends": depends_on}
    return node


def find_input(graph: Graph, role: str) -> Node:
    (node,) = (n for n in graph.find_nodes(op="placeholder") if not is_constant(n) and n.meta["role"] == role)
    return node


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """The nodes and all that they are computed from."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def evaluate(node: Node, known: dict[Node, Any] | None = None) -> Any:
    """Computes a node on the CPU from the weights and from `known`, to which it adds."""
    known = {} if known is None else known
    if node not in known:
        if node.op == "placeholder":
            node.meta["is_evaluated"] = True  # the plan then holds only for these values
            known[node] = val(node).detach().cpu()
        else:
            args, kwargs = map_arg((node.args, node.kwargs), lambda n: evaluate(n, known))
            on_cpu = {"device": torch.device("cpu")} if "device" in kwargs else {}
            known[node] = call(node.target, args, {**kwargs, **on_cpu})
    return known[node]
