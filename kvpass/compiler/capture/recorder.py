"""Writes the ATen ops of one forward pass on a tape.

Running a few tokens is far quicker than tracing symbolically, and a dispatch mode touches no other thread.
The passes then free the graph from the number of tokens that it was run with.
"""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from kvpass.compiler.capture.by_hand.sdpa import written_out
from kvpass.compiler.capture.decompositions import DECOMPOSITIONS
from kvpass.compiler.capture.fake_matmuls import MATMULS, fake_result
from kvpass.compiler.capture.tape import ByTensor, Tape, Value, depends_of, shape_of
from kvpass.compiler.capture.views import View, is_clamped
from kvpass.errors import Unsupported
from kvpass.kernels import constants
from kvpass.kernels.ops import Op
from kvpass.passes.graph import Depends, aten
from kvpass.upstream.torch_private import OpOverload, TorchDispatchMode, is_composite, mutates
from kvpass.weights.packed_tensor import place_of
from kvpass.weights.watch import can_be_watched

_MAX_LITERAL = 1 << 16


class Recorder(TorchDispatchMode):
    def __init__(self, weights: Mapping[str, Tensor], tokens: int | None = None) -> None:
        super().__init__()
        self._tokens = tokens
        self._tape = Tape()
        self._names = {id(tensor): name for name, tensor in weights.items()}
        # Each tensor's value, and how often its storage had been written when that was recorded.
        self._values: ByTensor[tuple[Value, int]] = ByTensor()
        self._writes: Counter[object] = Counter()
        self._views = WeakIdKeyDictionary()
        self.modules = [""]  # the names of those that are running
        self.is_paused = False

    def leave_module(self, *_: Any) -> None:
        self.modules.pop()

    def add_input(self, role: str, tensor: Tensor, depends_on: Depends) -> None:
        self._track(tensor, self._tape.add_input(role, tensor, depends_on))

    def finish(self, result: Tensor) -> Tape:
        self._tape.result = self._value_of(result)
        return self._tape

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _EscapeGuard(self), self:
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def check_index(self, tensor: Tensor, index: Any) -> None:
        """On a few tokens, `x[:, :100]` takes them all, and no op shows that it would not on more."""
        known = self._values.get(tensor)
        is_varying = known is not None and known[0].depends != Depends.WEIGHTS
        if self._tokens and is_varying and is_clamped(tensor.shape, index, self._tokens):
            raise Unsupported("the model picks tokens by their place in the input")

    def call_opaque(self, op: Op) -> Tensor:
        """Runs `op`, and records it as one node."""
        with self.paused():
            return self._record(type(op), type(op), (), vars(op))

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return op(*args, **kwargs)
        # Ops on tensors made in inference mode arrive here whole, and others already decomposed.
        if op in DECOMPOSITIONS or is_composite(op):
            with self:
                result = DECOMPOSITIONS.get(op, op.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        self.is_paused = True  # as `paused` does, in a fraction of the time
        try:
            if op is aten._local_scalar_dense.default:
                number = op(*args)
                self._tape.add(None, constants.guard, x=self._value_of(args[0]), expected=number)
                return number
            return self._record(op, _functional_form(op), args, kwargs)
        finally:
            self.is_paused = False

    def _record(self, op: Callable[..., Any], target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        inputs, named = map_aggregate((args, kwargs), self._value_of)
        # The model's Python code may branch on any value but those that follow from the tokens.
        is_fake = op in MATMULS and depends_of((*inputs, *named.values())) == Depends.TOKENS
        result = fake_result(op, args, kwargs) if is_fake else op(*args, **kwargs)
        result = result.reference() if isinstance(result, Op) else result
        if op is aten.copy_.default and args[0].dtype == args[1].dtype:
            target, inputs, named = aten.expand.default, (inputs[1], list(result.shape)), {}
        value = self._tape.add(map_aggregate(result, shape_of), target, *inputs, **named)
        value.module = self.modules[-1]
        if target is not op:
            if torch.Tag.inplace_view in getattr(op, "tags", ()):
                self._views.clear()  # they may have been made of its old shape
            self._write(result, value)
        elif isinstance(result, Tensor):
            self._track(result, value)
            if isinstance(op, OpOverload) and op.is_view and not kwargs and result is not args[0]:
                self._views[result] = View(args[0], op, tuple(args[1:]))
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                if isinstance(item, Tensor):
                    self._track(item, self._tape.add(shape_of(item), operator.getitem, value, index))
        elif result is not None:
            raise Unsupported("the model's Python code reads a value that it has computed", detail=str(op))
        return result

    def _write(self, tensor: Tensor, value: Value) -> None:
        """Also to all that the tensor is a view of. Other views are made again when they are read."""
        written = [(tensor, value)]
        while (view := self._views.get(written[-1][0])) is not None:
            if (whole := view.written_back(self._tape, self._value_of(view.whole), written[-1][1])) is None:
                break
            written.append((view.whole, whole))
        self._writes[place_of(tensor)] += 1
        for pair in written:
            self._track(*pair)

    def _track(self, tensor: Tensor, value: Value) -> None:
        self._values[tensor] = value, self._writes_to(tensor)

    def _writes_to(self, tensor: Tensor) -> int:
        return self._writes[place_of(tensor)] if self._writes else 0

    def _value_of(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        if (known := self._values.get(tensor)) is None:
            if not can_be_watched(tensor):
                raise Unsupported("the model uses a tensor that is sparse, or of another library's class")
            if id(tensor) in self._names:
                value = self._tape.add_input(self._names[id(tensor)], tensor, Depends.WEIGHTS)
            elif tensor.numel() <= _MAX_LITERAL:
                value = self._tape.add_literal(tensor)
            else:
                raise Unsupported("the model uses a large tensor that is none of its parameters or buffers")
        elif known[1] == self._writes_to(tensor):
            return known[0]
        elif (view := self._views.get(tensor)) is None:
            raise Unsupported("the model changes a tensor in place through a view of it")
        else:
            value = self._tape.add(shape_of(tensor), view.op, self._value_of(view.whole), *view.args)
        self._track(tensor, value)
        return value


class _EscapeGuard(TorchFunctionMode):
    """Refuses the ways of reading a tensor that no dispatch mode sees, and writes SDPA out."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__) and not self._recorder.is_paused:
            raise Unsupported(f"the model's Python code reads a tensor with {function.__name__}()")
        if function in (Tensor.__getitem__, Tensor.__setitem__) and not self._recorder.is_paused:
            self._recorder.check_index(*args[:2])
        if function is scaled_dot_product_attention and not self._recorder.is_paused:
            function = written_out
        return function(*args, **(kwargs or {}))


@functools.cache
def _functional_form(op: OpOverload) -> OpOverload:
    """The op itself, or its overload that writes to nothing."""
    if "scaled_dot_product" in op.__name__:
        raise Unsupported("it calls one of torch's private attention kernels")
    # Before the op runs, so that capturing never draws from the user's generator.
    if torch.Tag.nondeterministic_seeded in op.tags:
        raise Unsupported(
            "the model draws random numbers, as dropout does until model.eval() is called", detail=str(op)
        )
    if torch.Tag.dynamic_output_shape in op.tags and op is not aten.index.Tensor:
        raise Unsupported("a layer picks out tokens by their values", detail=str(op))
    if not mutates(op):
        return op
    name, _, overload = op.__name__.partition(".")
    functional = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    if functional is None or mutates(functional):
        raise Unsupported(
            "the model changes a tensor in place in a way that kvpass cannot follow", detail=str(op)
        )
    return functional
