"""Writes the ATen ops of one real forward pass into an FX graph.

Running a few real tokens is far quicker than tracing symbolically, and as a dispatch mode it
touches no other thread. The passes then free the graph from the number of tokens that it was run with.
"""

import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from kvpass.capture.decompositions import DECOMPOSITIONS
from kvpass.capture.views import View, is_clamped
from kvpass.errors import Unsupported
from kvpass.kernels import constants
from kvpass.passes.graph import Depends, aten, insert, insert_input, insert_literal, is_constant, shaped
from kvpass.torch_private import OpOverload, TorchDispatchMode, mutates
from kvpass.weights.packed_tensor import place_of

_LARGEST_LITERAL = 1 << 16


class Recorder(TorchDispatchMode):
    def __init__(self, weights: Mapping[str, Tensor], tokens: int | None = None) -> None:
        super().__init__()
        self._tokens = tokens
        self.graph = Graph()
        self._end = self.graph.output(None)
        self._names = {id(tensor): name for name, tensor in weights.items()}
        # Each tensor's node, and how often its storage had been written when that was recorded.
        self._nodes = WeakIdKeyDictionary()
        self._writes: Counter[object] = Counter()
        self._views = WeakIdKeyDictionary()
        self._modules = [""]
        self._paused = False

    def enter_module(self, name: str) -> None:
        self._modules.append(name)

    def leave_module(self) -> None:
        self._modules.pop()

    def add_input(self, role: str, tensor: Tensor, depends_on: Depends) -> None:
        self._track(tensor, insert_input(self.graph, role, _describe(tensor), depends_on))

    def finish(self, result: Tensor) -> Graph:
        self._end.args = (self._node_of(result),)
        return self.graph

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _NoEscape(self), self:
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was_paused

    @property
    def is_paused(self) -> bool:
        return self._paused

    def check_index(self, tensor: Tensor, index: Any) -> None:
        """On a few tokens, `x[:, :100]` takes them all, and no op shows that it would not on more."""
        known = self._nodes.get(tensor)
        is_varying = known is not None and not is_constant(known[0])
        if self._tokens and is_varying and is_clamped(tensor.shape, index, self._tokens):
            raise Unsupported("the model picks tokens by their place in the input")

    def call_opaque(self, op: Callable[..., Tensor], **kwargs: Any) -> Tensor:
        """Runs `op`, and records it as one node."""
        with self.paused():
            return self._record(op, op, (), kwargs)

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return op(*args, **kwargs)
        # Ops on tensors made in inference mode arrive here whole, and others already decomposed.
        with self:
            result = DECOMPOSITIONS.get(op, op.decompose)(*args, **kwargs)
        if result is not NotImplemented:
            return result
        with self.paused():
            _refuse_unrepeatable(op)
            if op is aten._local_scalar_dense.default:
                value = op(*args)
                insert(self._end, None, constants.guard, x=self._node_of(args[0]), expected=value)
                return value
            return self._record(op, _functional_form(op), args, kwargs)

    def _record(self, op: Callable[..., Any], target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        node_args, node_kwargs = map_aggregate((args, kwargs), self._node_of)
        result = op(*args, **kwargs)
        if op is aten.copy_.default and args[0].dtype == args[1].dtype:
            target, node_args, node_kwargs = aten.expand.default, (node_args[1], list(result.shape)), {}
        node = insert(self._end, map_aggregate(result, _describe), target, *node_args, **node_kwargs)
        node.meta["module"] = self._modules[-1]  # only for messages
        if target is not op:
            if torch.Tag.inplace_view in getattr(op, "tags", ()):
                self._views.clear()  # they may have been made of its old shape
            self._write(result, node)
        elif isinstance(result, Tensor):
            self._track(result, node)
            if isinstance(op, OpOverload) and op.is_view and not kwargs and result is not args[0]:
                self._views[result] = View(args[0], op, tuple(args[1:]))
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                if isinstance(item, Tensor):
                    self._track(item, insert(self._end, _describe(item), operator.getitem, node, index))
        elif result is not None:
            raise Unsupported(f"the model's Python code reads the result of {op}")
        return result

    def _write(self, tensor: Tensor, node: Node) -> None:
        """Also to all that the tensor is a view of. Other views are made again when they are read."""
        written = [(tensor, node)]
        while (view := self._views.get(written[-1][0])) is not None:
            if (whole := view.written_back(self._end, self._node_of(view.whole), written[-1][1])) is None:
                break
            written.append((view.whole, whole))
        self._writes[place_of(tensor)] += 1
        for pair in written:
            self._track(*pair)

    def _track(self, tensor: Tensor, node: Node) -> None:
        self._nodes[tensor] = node, self._writes[place_of(tensor)]

    def _node_of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value not in self._nodes:
            if id(value) in self._names:
                self._track(value, insert_input(self.graph, self._names[id(value)], value, Depends.WEIGHTS))
            elif value.numel() <= _LARGEST_LITERAL:
                self._track(value, insert_literal(self._end, value))
            else:
                raise Unsupported("the model uses a large tensor that is none of its parameters or buffers")
        node, writes = self._nodes[value]
        if writes != self._writes[place_of(value)]:
            if (view := self._views.get(value)) is None:
                raise Unsupported("the model changes a tensor in place through a view of it")
            node = insert(self._end, _describe(value), view.op, self._node_of(view.whole), *view.args)
            self._track(value, node)
        return node


class _NoEscape(TorchFunctionMode):
    """Refuses the ways of reading a tensor that no dispatch mode sees."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and not self._recorder.is_paused:
            raise Unsupported(f"the model's Python code reads a tensor with {function.__name__}()")
        if function in (Tensor.__getitem__, Tensor.__setitem__) and not self._recorder.is_paused:
            self._recorder.check_index(*args[:2])
        return function(*args, **(kwargs or {}))


def _refuse_unrepeatable(op: OpOverload) -> None:
    if "scaled_dot_product" in op.__name__:
        raise Unsupported("its attention does not go through transformers' AttentionInterface")
    # Before the op runs, so that capturing never draws from the user's generator.
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise Unsupported(
            f"the model draws random numbers ({op}), as dropout does until model.eval() is called"
        )
    if torch.Tag.dynamic_output_shape in op.tags and op is not aten.index.Tensor:
        raise Unsupported(f"the op {op} mixes tokens outside attention")


def _functional_form(op: OpOverload) -> OpOverload:
    if not mutates(op):
        return op
    name, _, overload = op.__name__.partition(".")
    functional = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    if functional is None or mutates(functional):
        raise Unsupported(f"the model changes a tensor in place with {op}")
    return functional


def _describe(value: Any) -> Any:
    return shaped(value.shape, value.dtype) if isinstance(value, Tensor) else value
