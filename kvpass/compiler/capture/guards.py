"""Notices, cheaply enough for every call, that a model's settings or code may have changed.

It holds on to every object that the traced code could reach: from the model, from the globals that it named,
and from its closures and defaults. A check asks whether each still refers to the same objects. It may fail
for a change that does not matter, and a fresh recording then decides.
"""

import array
import dis
import functools
import gc
import logging
import os
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from itertools import chain
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, GetSetDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from kvpass.compiler.capture.call_trace import Calls, is_library, package_of
from kvpass.compiler.capture.module_guards import Mode, ModuleGuards, are_same
from kvpass.upstream.accelerate_private import ACCELERATE_STATE
from kvpass.upstream.torch_private import global_forward_hooks
from kvpass.upstream.transformers_private import GENERATION_STATE, IDLE_TABLES
from kvpass.weights.read_only import ReadOnlyTensor
from kvpass.weights.watch import Watch

_UNREAD = GENERATION_STATE | ACCELERATE_STATE
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device})
_OPAQUE = (CodeType, FrameType, GetSetDescriptorType, logging.Logger, threading.Thread)
_COLLECTIONS = (dict, list, set, deque)
_TORCH_AS_MODELS_CALL_IT = ("torch.nn.", "torch.functional.", "torch._tensor.")
_FEW = 1024  # items
_IMMUTABLE_TYPE = 1 << 8  # in a class's flags
_MISSING = object()


class Guards:
    def __init__(self, model: nn.Module, calls: Calls, weights: Collection[Tensor]) -> None:
        """`weights` are watched by the caller."""
        self._own = own = ModuleGuards(model, _UNREAD)
        self._found = found = _Reachable(calls, [*own.modules, *map(vars, own.modules), *weights])
        attributes = chain.from_iterable(map(found.worth_visiting, own.guarded()))
        classes = dict.fromkeys(map(type, own.modules))
        found.visit([*classes, Tensor, *attributes, *own.hooks(), *chain(*map(_attributes_of, weights))])
        self._watch = Watch(found.tensors)
        self._objects, self._sizes = self._current()

    @property
    def mode(self) -> Mode:
        """As it was when they last held."""
        return self._own.mode

    def hold(self) -> bool:
        """Whatever the mode is."""
        try:
            objects, sizes = self._current()
            is_same = sizes == self._sizes and are_same(objects, self._objects) and self._own.hold()
        except RuntimeError:  # another thread changed a dict's size
            return False
        return is_same and self._watch.holds(self._found.tensors)

    def _current(self) -> tuple[list[Any], list[int]]:
        found = self._found
        objects = gc.get_referents(*found.holders)
        objects += chain.from_iterable(found.dicts)  # the collector skips keys that are texts
        for namespace, names in found.entries:
            objects += [namespace.get(name, _MISSING) for name in names]
        objects += chain.from_iterable(read() for read in found.readers)
        objects += (*global_forward_hooks(), torch.get_default_dtype())
        return objects, [len(objects), *map(len, found.collections)]


class _Reachable:
    def __init__(self, calls: Calls, skipped: Iterable[Any]) -> None:
        self.holders: list[Any] = []  # all that these refer to counts
        self.collections: list[Any] = []  # their lengths count
        self.dicts: list[Any] = []
        self.entries: list[tuple[dict[str, Any], list[str]]] = []  # of these namespaces, only these names
        self.readers: list[Callable[[], Iterable[Any]]] = []  # for state that is no reference
        self.tensors: list[Tensor] = []
        self._seen = {id(value): value for value in (*skipped, *IDLE_TABLES, sys.modules, os.environ)}
        self._pending: list[Any] = []
        self._named: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self._modules_read: set[tuple[int, frozenset[str]]] = set()
        self._ran = {
            key: call for key, call in calls.items() if not _is_trusted(call.globals.get("__name__"))
        }
        self._names = frozenset(chain.from_iterable(_uses(call.code).names for call in self._ran.values()))
        self._prefixes = tuple(name for name in self._names if name.endswith("_") and name.strip("_"))
        if any(call.is_patch for call in self._ran.values()):
            self.readers.append(lambda: chain.from_iterable(os.environ.items()))
        else:
            variables = [name for name in self._names if name.isupper() and name.isidentifier()]
            self.readers.append(lambda: map(os.environ.get, variables))
        for code, namespace, _ in self._ran.values():
            uses = _uses(code)
            self._read(namespace, uses.globals, uses.names)
            for module in _imported(uses.imports, namespace):
                self._read_module(module, uses.names)

    def visit(self, roots: Iterable[Any]) -> None:
        pending, seen = self._pending, self._seen
        pending += roots
        while pending:
            if type(value := pending.pop()) not in _PLAIN and id(value) not in seen:
                seen[id(value)] = value
                self._enter(value, type(value))
        self.entries = [(namespace, list(names)) for namespace, names in self._named.values()]

    def worth_visiting(self, attributes: dict[str, Any]) -> list[Any]:
        """Not what is large, or held weakly, under a name that no code has spelt or begun."""
        return [
            value
            for name, value in attributes.items()
            if type(value) not in _PLAIN
            and (name in self._names or not _is_large(value) or str(name).startswith(self._prefixes))
        ]

    def _enter(self, value: Any, kind: type) -> None:
        """Not by `isinstance`, which proxies and lazy objects would answer with code of their own."""
        if issubclass(kind, _COLLECTIONS):
            self.collections.append(value)
            # Most are a module's dicts for hooks, which need only stay empty.
            if value or kind not in (dict, OrderedDict, set):
                self.dicts += [value] if issubclass(kind, dict) else []
                self._hold(value)
        elif kind in (tuple, frozenset):
            self._pending += value
        elif issubclass(kind, Tensor):
            self.tensors.append(value)
            self._pending += _attributes_of(value)
        elif kind is FunctionType:
            self._enter_function(value)
        elif issubclass(kind, type):
            self._enter_class(value)
        elif issubclass(kind, ModuleType):
            self._read_module(value, self._names)
        elif issubclass(kind, np.ndarray | array.array | bytearray):
            self._follow(functools.partial(_array_contents, value))
        elif kind is ContextVar:
            self._follow(lambda: [value.get(_MISSING)])
        elif issubclass(kind, threading.local):
            self._follow(lambda: vars(value).values())
        elif kind is weakref.ref or kind in weakref.ProxyTypes:
            self._pending.append(_target_of(value))
        elif kind is BuiltinFunctionType:
            self._pending += [] if isinstance(value.__self__, ModuleType) else [value.__self__]
        elif not issubclass(kind, _OPAQUE) and package_of(kind.__module__) != "kvpass":
            if kind.__dictoffset__:
                # Python makes this on demand, which would later look like a change.
                with suppress(AttributeError):  # from Python 3.12 on, a TypeVar keeps its own hidden
                    self._enter_attributes(object.__getattribute__(value, "__dict__"))
            self._hold(value)

    def _enter_attributes(self, attributes: dict[str, Any]) -> None:
        if id(attributes) not in self._seen:
            self._seen[id(attributes)] = attributes
            for kept in (self.holders, self.collections, self.dicts):
                kept.append(attributes)
            self._pending += self.worth_visiting(attributes)

    def _enter_function(self, function: FunctionType) -> None:
        if id(function.__code__) in self._ran:
            self.holders.append(function)
            self._pending += (function.__closure__, function.__defaults__, function.__kwdefaults__)
        # A decorator of the standard library hides what it wraps in here.
        self._pending.append(vars(function))

    def _enter_class(self, kind: type) -> None:
        if kind.__flags__ & _IMMUTABLE_TYPE or _is_trusted(kind.__module__):
            return
        [namespace] = gc.get_referents(vars(kind))
        self.holders.append(namespace)
        self.readers.append(lambda: kind.__mro__)
        self._pending += kind.__mro__
        if is_library(kind.__module__):
            # Many keep tables that no forward pass reads.
            self._pending += (v for name, v in namespace.items() if callable(v) or name in self._names)
        else:
            self._pending += self.worth_visiting(namespace)

    def _hold(self, value: Any) -> None:
        self.holders.append(value)
        self._pending += gc.get_referents(value)

    def _follow(self, read: Callable[[], Iterable[Any]]) -> None:
        self.readers.append(read)
        self._pending += read()

    def _read_module(self, module: ModuleType, names: frozenset[str]) -> None:
        namespace = vars(module)
        # The program's own may be passed around, and read by a name that is computed.
        names = names if (is_known := is_library(namespace.get("__name__"))) else self._names
        if (id(module), names) not in self._modules_read:
            self._modules_read.add((id(module), names))
            self._read(namespace, filter(namespace.__contains__, names), names)
            if not is_known:
                self.holders.append(namespace)

    def _read(self, namespace: dict[str, Any], names: Iterable[str], attributes: frozenset[str]) -> None:
        """Of a module that is found there, only the `attributes` count."""
        _, known = self._named.setdefault(id(namespace), (namespace, set()))
        for name in names:
            known.add(name)
            value: Any = namespace.get(name)
            if issubclass(type(value), ModuleType):
                self._read_module(value, attributes)
            else:
                self._pending.append(value)


class _Uses(NamedTuple):
    globals: frozenset[str]
    imports: frozenset[str]
    names: frozenset[str]  # attributes, and the texts that `getattr` may be given


@functools.lru_cache(4096)
def _uses(code: CodeType) -> _Uses:
    named = [(i.opname, i.argval) for i in dis.get_instructions(code) if i.opcode in dis.hasname]
    texts = (constant for constant in code.co_consts if isinstance(constant, str))
    return _Uses(
        frozenset(name for op, name in named if op in ("LOAD_GLOBAL", "LOAD_NAME")),
        frozenset(name for op, name in named if op == "IMPORT_NAME"),
        frozenset((*code.co_names, *texts)),
    )


def _imported(names: Iterable[str], namespace: dict[str, Any]) -> Iterator[ModuleType]:
    """What an import of these names inside a function may give, be it relative or not."""
    parts = (namespace.get("__package__") or "").split(".")
    for name in names:
        relative = (".".join(filter(None, (*parts[:end], name))) for end in range(len(parts) + 1))
        yield from filter(None, map(sys.modules.get, (package_of(name), *relative)))


def _is_trusted(module: Any) -> bool:
    """Code that no model is patched through, and whose tables change as it runs."""
    if (package := package_of(module)) == "torch":
        return not f"{module}.".startswith(_TORCH_AS_MODELS_CALL_IT) and module != "torch"
    return package == "kvpass" or package in sys.stdlib_module_names


def _attributes_of(tensor: Tensor) -> list[dict[str, Any]]:
    return [] if issubclass(type(tensor), ReadOnlyTensor) else [vars(tensor)]


def _is_large(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return bool(value.size > _FEW)
    return kind is weakref.ref or (kind in (*_COLLECTIONS, tuple) and len(value) > _FEW)


def _array_contents(values: Any) -> list[Any]:
    values = np.ascontiguousarray(values)
    contents = values.tobytes() if values.dtype.hasobject else values.view(np.uint8).data
    return [f"{values.dtype}{values.shape}{xxhash.xxh3_128_hexdigest(contents)}"]


def _target_of(reference: Any) -> Any:
    try:
        return reference() if type(reference) is weakref.ref else reference.__repr__.__self__
    except (ReferenceError, AttributeError):
        return None
