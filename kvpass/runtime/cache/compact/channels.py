"""A block's KV as one vector a token: each layer's keys with their rotation undone, and then its values."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from kvpass.kernels.plan import LayerKV
from kvpass.kernels.sealed import SealedFormat
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache.index import Place
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.rotation import Rotation, key_rotations


class Channels:
    """Works on packed blocks, on the CPU. Vectors are the columns of a [channels, tokens] tensor."""

    def __init__(self, decoder: Decoder) -> None:
        self.layers = decoder.backend.plan.layers
        self.rotations = key_rotations(decoder.plan)
        self._positions = decoder.positions
        self._block_bytes = decoder.kv.block_bytes
        self._sizes = [
            layer.kv_heads * size for layer in self.layers for size in (layer.key_size, layer.value_size)
        ]
        self.count = sum(self._sizes)

    def of(self, packed: Tensor, sealed: bool, place: Place) -> Tensor:
        """Of one block. Any thread may call it."""
        vectors = torch.empty(self.count, BLOCK_SIZE, dtype=torch.float32, device="cpu")
        turn = self._turning(place, BLOCK_SIZE, undo=True)
        for layer, rotation, stored, (keys, values) in zip(
            self.layers, self.rotations, self._stored(packed[None], sealed), self.parts(vectors), strict=True
        ):
            k, v = _format(layer).unseal(*stored) if sealed else (stored[0].mT, stored[1])
            keys.copy_(turn(rotation, k[0]))
            values.copy_(v[0])
        return vectors

    def packed(self, vectors: Tensor, sealed: bool, place: Place) -> Tensor:
        """[blocks, bytes], of blocks that follow one another. For the holder of the engine's lock."""
        tokens = vectors.shape[1]
        self._positions.reserve(place.start + tokens, place.is_long)
        packed = vectors.new_empty(tokens // BLOCK_SIZE, self._block_bytes[sealed], dtype=torch.uint8)
        turn = self._turning(place, tokens, undo=False)
        for layer, rotation, stored, (keys, values) in zip(
            self.layers, self.rotations, self._stored(packed, sealed), self.parts(vectors), strict=True
        ):
            k, v = (x.unflatten(1, (-1, BLOCK_SIZE)).transpose(0, 1) for x in (turn(rotation, keys), values))
            for target, source in zip(
                stored, [_format(layer).seal(k, v)] if sealed else [k.mT, v], strict=True
            ):
                target.copy_(source)
        return packed

    def parts(self, vectors: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of each layer's keys and values, as [kv_heads, tokens, size]."""
        pieces = vectors.split(self._sizes)
        for layer, keys, values in zip(self.layers, pieces[::2], pieces[1::2], strict=True):
            yield keys.unflatten(0, (layer.kv_heads, -1)).mT, values.unflatten(0, (layer.kv_heads, -1)).mT

    def _stored(self, packed: Tensor, sealed: bool) -> Iterator[list[Tensor]]:
        """Views of each layer's parts, with a row for each block."""
        start = 0
        for layer in self.layers:
            views = []
            for part in filter(None, [layer.sealed_part] if sealed else layer.exact_parts):
                views.append(packed[:, start : start + part.nbytes].view(part.dtype).unflatten(1, part.shape))
                start += part.nbytes
            yield views

    def _turning(self, place: Place, tokens: int, undo: bool) -> Callable[[Rotation | None, Tensor], Tensor]:
        """To position 0, or back from there."""
        table = self._positions.computed(place.is_long)
        own, first = table[place.start : place.start + tokens].cpu(), table[:1].cpu()
        rows = (own, first) if undo else (first, own)
        turns = {rotation: rotation.between(*rows) for rotation in set(self.rotations) if rotation}
        return lambda rotation, keys: turns[rotation](keys) if rotation else keys


def _format(layer: LayerKV) -> SealedFormat:
    return SealedFormat(layer.bits, layer.key_size, layer.value_size)
