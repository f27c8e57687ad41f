"""The ops of one forward pass as plain records, which are far quicker to make than an FX graph's nodes."""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from kvpass.kernels import constants
from kvpass.kernels.interpreter import name_of
from kvpass.kernels.ops import map_leaves
from kvpass.passes.graph import Depends, aten, insert, insert_input, shaped
from kvpass.weights.read_only import contents_of

Entry = TypeVar("Entry")


@dataclass(slots=True)
class Shaped:
    shape: torch.Size
    dtype: torch.dtype


@dataclass(slots=True, eq=False, repr=False)
class Value:
    """An input if it has a role, and else an op's result."""

    index: int
    like: Any  # a weight itself, or Shaped in the place of each tensor
    depends: Depends
    role: str | None = None
    target: Any = None
    args: Any = ()
    kwargs: Any = field(default_factory=dict)
    module: str | None = None  # only for messages

    def __repr__(self) -> str:
        return f"%{self.index}"

    @property
    def inputs(self) -> list["Value"]:
        found: list[Value] = []
        map_leaves((self.args, self.kwargs), Value, found.append)
        return found


class ByTensor(Generic[Entry]):
    """Keeps no tensor alive. Unlike torch's WeakIdKeyDictionary it frees no entry, and is far quicker."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], Entry]] = {}

    def __setitem__(self, tensor: Tensor, entry: Entry) -> None:
        self._entries[id(tensor)] = weakref.ref(tensor), entry

    def get(self, tensor: Tensor) -> Entry | None:
        found = self._entries.get(id(tensor))
        return found[1] if found and found[0]() is tensor else None


class Tape:
    def __init__(self) -> None:
        self.values: list[Value] = []
        self.result: Any = None

    def input(self, role: str) -> Value:
        return next(value for value in self.values if value.role == role)

    def add_input(self, role: str, tensor: Tensor, depends: Depends) -> Value:
        like = tensor if depends == Depends.WEIGHTS else shape_of(tensor)
        self.values.append(value := Value(len(self.values), like, depends, role))
        return value

    def add(self, like: Any, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Value:
        depends = depends_of((*args, *kwargs.values()))
        self.values.append(value := Value(len(self.values), like, depends, None, target, args, kwargs))
        return value

    def add_literal(self, tensor: Tensor) -> Value:
        values = {"values": tensor.flatten().tolist(), "shape": list(tensor.shape), "dtype": tensor.dtype}
        return self.add(shape_of(tensor), constants.literal, **values, device=tensor.device)

    def add_view(self, target: Callable[..., Any], x: Value, *args: Any) -> Value:
        view = target(shaped(x.like.shape, x.like.dtype), *args)
        return self.add(shape_of(view), target, x, *args)

    @contextmanager
    def replacing(self, old: Value) -> Iterator[None]:
        """Values that are added within this go before `old`, which becomes the last of them."""
        self.values, later = self.values[: old.index], self.values[old.index :]
        yield
        old.target, old.args, old.kwargs = aten.alias.default, (self.values[-1],), {}
        for value in later:
            value.index = len(self.values)
            self.values.append(value)
            if value.role is None:
                value.depends = depends_of((*value.args, *value.kwargs.values()))

    def text(self) -> str:
        """All that the graph is made of, but for the weights' values. It is the same in any process."""
        lines = [
            (name_of(v.target), v.args, v.kwargs) if v.role is None else (v.role, _layout_of(v.like))
            for v in self.values
        ]
        return repr((lines, self.result))

    def graph(self) -> Graph:
        graph, nodes = Graph(), list[Node]()
        end = graph.output(None)

        def node_of(leaf: Any) -> Any:
            return nodes[leaf.index] if isinstance(leaf, Value) else leaf

        for value in self.values:
            like = map_aggregate(value.like, _on_meta)
            if value.role is None:
                args, kwargs = map_aggregate((value.args, value.kwargs), node_of)
                nodes.append(insert(end, like, value.target, *args, **kwargs))
            else:
                nodes.append(insert_input(graph, value.role, like, value.depends))
            if value.module is not None:
                nodes[-1].meta["module"] = value.module
        end.args = (node_of(self.result),)
        return graph


def needed_for(results: Iterable[Value], given: Collection[Value] = ()) -> set[Value]:
    """The results and all that they are computed from, if some values need not be computed."""
    found: set[Value] = set()
    pending = list(results)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += [] if value in given else value.inputs
    return found


def depends_of(arguments: Any) -> Depends:
    most = Depends.WEIGHTS
    for argument in arguments:
        if type(argument) is Value:
            most = max(most, argument.depends)
        elif isinstance(argument, (list, tuple)) and argument and type(argument[0]) is not int:
            most = max(most, depends_of(argument))
    return most


def shape_of(value: Any) -> Any:
    return Shaped(value.shape, value.dtype) if isinstance(value, Tensor) else value


def _on_meta(like: Any) -> Any:
    return shaped(like.shape, like.dtype) if isinstance(like, Shaped) else like


def _layout_of(like: Any) -> Any:
    return (shape_of(like), like.stride(), contents_of(like).dtype) if isinstance(like, Tensor) else like
