"""Tensors whose values torch sees only as copies. A write would be lost, so it raises."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from kvpass.errors import KVPassError
from kvpass.upstream.torch_private import OpOverload, WrapperTensor, written_arguments

aten = torch.ops.aten
# Their results share memory with their input, though their schemas do not say so.
_UNMARKED_VIEWS = (aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default, aten._unsafe_view.default)


def refuse_write(*_: Any, **__: Any) -> NoReturn:
    raise KVPassError(
        "Packed weights cannot be changed in place, nor can those that stay in a file. "
        "Call kvpass.restore(model) first, to unpack them."
    )


class ReadOnlyTensor(WrapperTensor):
    __setitem__ = apply_ = map_ = map2_ = refuse_write

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @property
    def contents(self) -> Tensor:
        """What it keeps in memory."""
        raise NotImplementedError

    def dequantize(self) -> Tensor:
        """An ordinary tensor of its values, in its dtype."""
        raise NotImplementedError

    def numpy(self, **settings: Any) -> Any:
        (array := self.dequantize().numpy(**settings)).setflags(write=False)
        return array

    def __dlpack__(self, **_: Any) -> NoReturn:
        raise KVPassError(
            "Packed weights have no memory to share. Export weight.dequantize(), which is a copy."
        )

    def tolist(self) -> list[Any]:
        return self.dequantize().tolist()

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if any(isinstance(tensor, ReadOnlyTensor) for tensor in written_arguments(op, args, kwargs)):
            refuse_write()
        is_view = (op.is_view or op in _UNMARKED_VIEWS) and isinstance(args[0], ReadOnlyTensor)
        args, kwargs = map_aggregate((args, kwargs), unpacked)
        result = op(*args, **kwargs)
        if not is_view:
            return result
        return UnpackedView(result) if isinstance(result, Tensor) else list(map(UnpackedView, result))


class UnpackedView(ReadOnlyTensor):
    """A view of a packed tensor that its packed form cannot give, such as one row."""

    _dense: Tensor

    def __new__(cls, dense: Tensor) -> "UnpackedView":
        view = cls.wrapper(dense.shape, dense.stride(), dense.dtype, dense.device)
        view._dense = dense
        return view

    @property
    def contents(self) -> Tensor:
        return self._dense

    def dequantize(self) -> Tensor:
        return self._dense

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self._dense)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._dense.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return torch.clone(self._dense)


def unpacked(value: Any) -> Any:
    return value.dequantize() if isinstance(value, ReadOnlyTensor) else value


def contents_of(tensor: Tensor) -> Tensor:
    """What a tensor keeps in memory, or would if it were not in a file."""
    return tensor.contents if isinstance(tensor, ReadOnlyTensor) else tensor
