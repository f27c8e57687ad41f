"""The ops that some code calls, with their arguments. It multiplies by no weight."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.fx.node import map_aggregate

from kvpass.compiler.capture.fake_matmuls import MATMULS, fake_result
from kvpass.compiler.capture.tape import ByTensor
from kvpass.upstream.torch_private import OpOverload, TorchDispatchMode, mutates
from kvpass.weights.digest import digest_of


class OpLog(TorchDispatchMode):
    def __init__(self, named: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.ops: list[Any] = []
        self._names: ByTensor[object] = ByTensor()
        for name, tensor in named.items():
            self._names[tensor] = name

    def name_of(self, tensor: Tensor) -> object:
        """The one that it was given, or the number of the op that gave it, or the digest of its values."""
        return self._names.get(tensor)

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops.append((op.name(), map_aggregate((args, kwargs), self._described)))
        result = fake_result(op, args, kwargs or {}) if op in MATMULS else op(*args, **kwargs or {})
        for tensor in result if isinstance(result, list | tuple) else [result]:
            # A cast to its own dtype gives the very weight back.
            if isinstance(tensor, Tensor) and not (args and tensor is args[0] and not mutates(op)):
                self._names[tensor] = len(self.ops)
        return result

    def _described(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if self._names.get(value) is None:
            # Two logs then agree at most for these very values.
            self._names[value] = digest_of([value])
        return self._names.get(value), *value.shape, value.dtype
