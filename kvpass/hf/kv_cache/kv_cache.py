import copy
import functools
import operator
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import Cache

from kvpass.errors import KVPassError
from kvpass.hf.kv_cache.layer import KV, BlockLayer
from kvpass.kernels.sealed import BITS
from kvpass.options import Options

_MAX_LAYERS = 4096


class KVCache(Cache):
    """A transformers cache in any `kv` format, with or without a model. See docs/reference/api.md.

    Keys and values are [batch, kv_heads, tokens, head_size]. A size that is left out is taken from what is
    stored, or has no limit, so `KVCache(kv="int8")` needs no config. Memory is taken as it is needed.
    """

    def __init__(
        self,
        layers: int | None = None,
        max_length: int | None = None,
        kv_heads: int | None = None,
        head_size: int | None = None,
        *,
        kv: str | None = None,
    ) -> None:
        sizes = {"layers": layers, "max_length": max_length, "kv_heads": kv_heads, "head_size": head_size}
        layers, self.max_length, self.kv_heads, self.head_size = (
            None if size is None else _whole_number(name, size, least=1) for name, size in sizes.items()
        )
        _whole_number("layers", layers or 1, least=1, most=_MAX_LAYERS)
        self.kv = Options(kv=kv).kv
        make_layer = functools.partial(BlockLayer, BITS[kv] if kv else 0, self.max_length)
        if layers is None:
            super().__init__(layer_class_to_replicate=make_layer)
        else:
            super().__init__(layers=[make_layer() for _ in range(layers)])

    def __repr__(self) -> str:
        return (
            f"KVCache({len(self)} layers, length={self.length}, max_length={self.max_length}, kv={self.kv!r})"
        )

    @property
    def length(self) -> int:
        """The tokens in its longest layer."""
        return max((layer.get_seq_length() for layer in self.layers), default=0)

    @property
    def remaining(self) -> int | None:
        """How many more tokens fit, or None if there is no limit."""
        return None if self.max_length is None else self.max_length - self.length

    @property
    def is_full(self) -> bool:
        return self.remaining == 0

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def write(self, layer: int, position: int, keys: Tensor, values: Tensor) -> None:
        """Replaces a layer's entries from a position on, and extends it if they go past its end.

        A sealed block that this touches is sealed again, which rounds its other entries a second time.
        """
        new, target = self._checked(keys, values), self._layer(layer)
        target.write(_whole_number("position", position, most=target.get_seq_length()), new)

    def append(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self.write(layer, self._layer(layer).get_seq_length(), keys, values)

    def read(self, layer: int, length: int | None = None) -> tuple[Tensor, Tensor]:
        """Copies of a layer's first keys and values, or of all that it holds."""
        source = self._layer(layer)
        if length is not None:
            length = _whole_number("length", length, most=source.get_seq_length())
        if source.is_initialized:
            return source.read(length)
        return KV(*torch.empty(2, 1, self.kv_heads or 0, 0, self.head_size or 0))

    def read_with(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """All that a layer holds, followed by these entries, which are not stored."""
        return self._layer(layer).read_with(self._checked(keys, values))

    def truncate(self, length: int) -> None:
        """Keeps the first tokens. A cut inside a sealed block opens it again, with its rounded values."""
        length = _whole_number("length", length)
        for layer in self.layers:
            layer.truncate(length)

    def clone(self) -> "KVCache":
        """An independent cache. It copies no tensor."""
        replica = copy.copy(self)
        replica.layers = [copy.copy(layer) for layer in self.layers]
        return replica

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._layer(layer_idx).update(*self._checked(key_states, value_states))

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self.max_length or -1

    def get_conv_state(self, *_: Any, **__: Any) -> NoReturn:
        raise KVPassError(
            "A KVCache holds keys and values, but this model has recurrent layers too. "
            'Leave it out, and call kvpass.optimize(model, kv="int8").'
        )

    get_recurrent_state = update_conv_state = has_previous_state = get_conv_state

    def _layer(self, index: int) -> BlockLayer:
        grows = self.layer_class_to_replicate is not None
        index = _whole_number("layer", index, most=_MAX_LAYERS - 1 if grows else len(self) - 1)
        self.layers += [self.layer_class_to_replicate() for _ in range(index + 1 - len(self))]
        return self.layers[index]

    def _checked(self, keys: Any, values: Any) -> KV:
        for name, tensor in (("keys", keys), ("values", values)):
            is_tensor = isinstance(tensor, Tensor)
            fits = is_tensor and tensor.is_floating_point() and tensor.dim() == 4
            if (
                fits
                and self.kv_heads in (None, tensor.shape[1])
                and self.head_size in (None, tensor.shape[3])
            ):
                continue
            given = f"{tensor.dtype} {list(tensor.shape)}" if is_tensor else type(tensor).__name__
            shape = f"[batch, {self.kv_heads or 'kv_heads'}, tokens, {self.head_size or 'head_size'}]"
            raise KVPassError(f"The {name} must be a float tensor of shape {shape}, but are {given}.")
        return KV(keys, values)


def _whole_number(name: str, value: Any, least: int = 0, most: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number < least or (most is not None and number > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        shown = repr(value) if isinstance(value, int | float | str) else f"a {type(value).__name__}"
        raise KVPassError(f"KVCache needs {name} to be a whole number {bounds}, but it is {shown}.")
    return number
