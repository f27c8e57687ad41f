import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from kvpass.errors import Unsupported
from kvpass.kernels import constants, ops
from kvpass.kernels.interpreter import name_of
from kvpass.passes.captured_ops import Embedded
from kvpass.passes.formulas import Formula
from kvpass.passes.graph import (
    Pass,
    arguments,
    aten,
    calls,
    evaluate,
    find_input,
    insert,
    insert_literal,
    is_constant,
    match,
    op_of,
    shaped,
    val,
)
from kvpass.passes.layouts import MOVES, Layout, insert_columns, moved
from kvpass.passes.recognize_pointwise import ARITHMETIC
from kvpass.passes.token_wise import output_token_axis
from kvpass.upstream.torch_private import OpOverload

_BLANKS = (aten.new_empty.default, aten.empty_like.default)


class FlattenTokens(Pass):
    """[1, heads, T, size] and every other shape  ->  [tokens, width], for any number of tokens

    Reshapes, transposes, slices and joins only renumber columns, and mostly vanish. This is also the
    proof that the model can be run a few tokens at a time: an op that mixes tokens has no flat form.
    """

    preserves_computation = False

    def rewrite_graph(self, graph: Graph) -> None:
        inputs = [find_input(graph, role) for role in ("token_ids", "positions")]
        self._tokens = val(inputs[0]).numel()
        self._layouts: dict[Node, Layout] = {}
        for node in inputs:
            shape = val(node).shape
            node.meta["val"] = shaped([self._tokens, 1], val(node).dtype)
            self._layouts[node] = Layout.in_order(node, shape, axis=1)

        for node in list(graph.nodes):
            self._at = node
            if node.op == "output":
                node.args = (self._flat(self._layout_of_logits(arguments(node)[0])),)
            elif calls(node, constants.guard) and not is_constant(node):
                raise Unsupported("the model's Python code branches on the values of its tokens")
            elif node.op == "call_function" and not is_constant(node) and isinstance(val(node), Tensor):
                self._layouts[node] = self._flatten(node)

    def _flatten(self, node: Node) -> Layout:
        is_fp32 = all(getattr(val(n), "dtype", None) == torch.float32 for n in (node, *self._varying(node)))
        if node.target in MOVES and all(map(self._has_dtype_of(node), node.all_input_nodes)):
            return self._move(node)
        if embedded := match(node, Embedded):
            x = self._flat(self._layouts[embedded.x])
            layout = self._emit(
                node, self._shared_axis(node), ops.Narrow(x=x, start=0, width=val(x).shape[1])
            )
            layout.sources[0].meta["is_embeddings"] = True
            return layout
        if is_fp32 and node.target in _BLANKS and val(node).shape.count(self._tokens) == 1:
            # Any values will do, and those of its input cost nothing.
            source = self._layouts[arguments(node)[0]]
            return source.first_everywhere(val(node).shape, val(node).shape.index(self._tokens))
        if formula := match(node, Formula):
            return self._formula(node, formula)
        if is_fp32 and (op := op_of(node)):
            return self._pointwise(node, op) if calls(node, ops.Activate) else self._along_last_dim(node, op)
        if is_fp32 and calls(node, aten.neg.default):
            return self._pointwise(node, ops.Arithmetic(x=node.args[0], y=-1.0, operation="mul"))
        if is_fp32 and node.target in ARITHMETIC and len(node.args) == 2 and not node.kwargs:
            x, y = arguments(node)
            return self._pointwise(node, ops.Arithmetic(x=x, y=y, operation=ARITHMETIC[node.target]))
        if (
            calls(node, aten.embedding.default)
            and is_constant(node.args[0])
            and val(node).dtype == torch.float32
        ):
            indices = self._layouts[arguments(node)[1]]
            return self._emit(
                node, indices.axis, ops.Embedding(table=node.args[0], indices=self._flat(indices))
            )
        return self._leave_to_torch(node)

    def _move(self, node: Node) -> Layout:
        inputs = node.all_input_nodes
        layout = moved(_as_function(node, inputs), [self._layouts[n] for n in inputs], self._tokens)
        return layout or _mixes_tokens(node)

    def _along_last_dim(self, node: Node, op: ops.Op) -> Layout:
        layouts = {n: self._layouts[n] for n in self._varying(node)}
        axis = self._shared_axis(node)
        shape = val(node).shape
        if axis == len(shape) - 1:
            _mixes_tokens(node)
        if shape[:-1].numel() != self._tokens and not op.acts_on_runs:
            return self._leave_to_torch(node)  # several vectors a token, such as one for each head
        return self._emit(node, axis, op.map(Node, lambda n: self._flat(layouts[n]) if n in layouts else n))

    def _pointwise(self, node: Node, op: ops.Op) -> Layout:
        axis, shape = self._shared_axis(node), val(node).shape

        def flat(value: Any) -> Any:
            if isinstance(value, str):
                return value
            if not isinstance(value, Node):
                value = insert_literal(node, torch.tensor(value, dtype=torch.float32, device="cpu"))
            return self._operand(value, shape, axis)

        return self._emit(node, axis, type(op)(**{name: flat(value) for name, value in vars(op).items()}))

    def _formula(self, node: Node, formula: Formula) -> Layout:
        axis, shape = self._shared_axis(node), val(node).shape
        sources, width = (
            [self._operand(n, shape, axis) for n in formula.sources],
            shape.numel() // self._tokens,
        )
        terms = [[*term, 0, width, 0, 1] if term[0] == "read" else list(term) for term in formula.terms]
        return self._emit(node, axis, ops.Pointwise(sources=sources, terms=terms, outputs=width))

    def _operand(self, value: Node, shape: torch.Size, axis: int) -> Node:
        if is_constant(value):
            return self._constant_row(value, shape, axis)
        return self._flat(self._layouts[value].broadcast(shape))

    def _constant_row(self, constant: Node, shape: torch.Size, axis: int) -> Node:
        """A constant operand of a pointwise op, as the one row that it is for every token."""
        node, own_axis = self._at, axis - len(shape)
        if val(constant).dim() >= -own_axis and val(constant).shape[own_axis] > 1:
            values = evaluate(constant)
            if not torch.equal(values, values.narrow(own_axis, 0, 1).expand_as(values)):
                raise Unsupported("the model numbers tokens by their place in the input, not by position_ids")
        size = shape.numel() // self._tokens
        row = insert(node, shaped(shape), aten.expand.default, constant, list(shape))
        row = insert(node, None, aten.select.int, row, axis, 0)
        row = insert(node, shaped([1, size]), aten.reshape.default, row, [1, size])
        return insert(node, shaped([1, size]), aten._to_copy.default, row, dtype=torch.float32)

    def _leave_to_torch(self, node: Node) -> Layout:
        """Calls the op as it was, between reshapes that work for any number of tokens."""
        source = arguments(node)[0] if calls(node, operator.getitem) else node
        inputs = self._varying(source)
        if isinstance(source.target, OpOverload) and source.target.namespace != "aten":
            raise Unsupported("the model calls a kernel of its own", detail=str(source.target))
        layouts = [self._layouts[n] for n in inputs]
        operands = [(self._shape_of(layout), layout.axis) for layout in layouts]
        axis = output_token_axis(_as_function(node, inputs), operands, self._tokens)
        if axis is None:
            _mixes_tokens(source)

        shaped_inputs = dict(zip(inputs, map(self._unflat, layouts), strict=True))
        args, kwargs = map_arg((source.args, source.kwargs), lambda n: shaped_inputs.get(n, n))
        result = insert(node, None, source.target, *args, **kwargs)
        if source is not node:
            result = insert(node, None, operator.getitem, result, node.args[1])
        result = insert(node, None, aten.movedim.int, result, axis, 0)
        return self._emit(node, axis, aten.reshape.default, result, [-1, val(node).numel() // self._tokens])

    def _emit(self, node: Node, axis: int, op: Any, *args: Any) -> Layout:
        """Adds the flat form of `node`, with each token's elements in their old order."""
        result = shaped([self._tokens, val(node).numel() // self._tokens], val(node).dtype)
        return Layout.in_order(insert(node, result, op, *args), val(node).shape, axis)

    def _flat(self, layout: Layout) -> Node:
        """A flat value that holds exactly the layout's elements, in order."""
        return insert_columns(self._at, layout.sources, layout.columns.flatten().numpy())

    def _unflat(self, layout: Layout) -> Node:
        others = layout.columns.squeeze(layout.axis).shape
        rows = insert(self._at, None, aten.reshape.default, self._flat(layout), [-1, *others])
        return insert(self._at, None, aten.movedim.int, rows, 0, layout.axis)

    def _shape_of(self, layout: Layout) -> Tensor:
        shape = list(layout.columns.shape)
        shape[layout.axis] = self._tokens
        return shaped(shape, val(layout.sources[0]).dtype)

    def _shared_axis(self, node: Node) -> int:
        axes = {self._layouts[n].axis_from_end for n in self._varying(node)}
        return val(node).dim() + axes.pop() if len(axes) == 1 else _mixes_tokens(node)

    def _layout_of_logits(self, logits: Node) -> Layout:
        layout = self._layouts.get(logits)
        if (
            layout is None
            or val(logits).shape[:-1] != (1, self._tokens)
            or val(logits).dtype != torch.float32
        ):
            raise Unsupported("the model does not return one row of logits for each token")
        return layout

    def _has_dtype_of(self, node: Node) -> Callable[[Node], bool]:
        return lambda n: n in self._layouts and val(self._layouts[n].sources[0]).dtype == val(node).dtype

    @staticmethod
    def _varying(node: Node) -> list[Node]:
        return [n for n in node.all_input_nodes if not is_constant(n)]


def _as_function(node: Node, inputs: list[Node]) -> Callable[[list[Tensor]], Tensor]:
    return lambda values: evaluate(node, dict(zip(inputs, values, strict=True)))


def _mixes_tokens(node: Node) -> NoReturn:
    raise Unsupported(
        "a layer mixes tokens in a way that kvpass does not know",
        detail=f"{name_of(node.target)} mixes tokens",
    )
