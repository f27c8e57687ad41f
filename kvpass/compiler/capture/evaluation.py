"""Computes the values on a tape that do not follow from the tokens."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx.node import map_aggregate

from kvpass.compiler.capture.spans import Span
from kvpass.compiler.capture.tape import Tape, Value
from kvpass.errors import Unsupported
from kvpass.kernels.interpreter import NARROW_DTYPES, call


class Evaluator:
    """On the CPU, and as a plan would: in fp32 where the model computes in its weights' 16 bits."""

    def __init__(self, tape: Tape, span: Span) -> None:
        self._stored = {value.like.dtype for value in tape.values if value.role}
        self._known: dict[Value, Any] = {tape.input("positions"): span.positions("cpu")}

    def __call__(self, value: Value) -> Any:
        if value not in self._known:
            self._known[value] = value.like.detach().cpu() if value.role else self.call(value, {})
        return self._known[value]

    def call(self, value: Value, given: Mapping[Value, Any]) -> Any:
        """Its op, with these in the place of some inputs."""

        def argument(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return given[leaf] if leaf in given else self(leaf)
            if isinstance(leaf, torch.dtype) and leaf in NARROW_DTYPES:
                if leaf not in self._stored:
                    raise Unsupported(f"the model rounds to {leaf}, which is not its weights' dtype")
                return torch.float32
            return torch.device("cpu") if isinstance(leaf, torch.device) else leaf

        return call(value.target, *map_aggregate((value.args, value.kwargs), argument))
