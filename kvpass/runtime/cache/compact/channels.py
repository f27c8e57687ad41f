"""A block's KV as one vector a token: each layer's keys with their rotation undone, and then its values."""

import operator
from collections.abc import Iterator

import torch
from torch import Tensor

from kvpass.kernels.cpu.variants import native_backends
from kvpass.kernels.ops import StoreKV
from kvpass.kernels.plan import LayerKV
from kvpass.kernels.sealed import SealedFormat
from kvpass.kernels.single_ops import native_ops
from kvpass.kernels.step import BLOCK_SIZE, Step
from kvpass.runtime.cache.index import Place
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.rotation import Rotation, key_rotations


class Channels:
    """Works on packed blocks, on the CPU."""

    def __init__(self, decoder: Decoder) -> None:
        self.layers = decoder.backend.plan.layers
        self.rotations = key_rotations(decoder.plan)
        self._positions = decoder.positions
        self._storage = decoder.kv
        self._sizes = [
            layer.kv_heads * size for layer in self.layers for size in (layer.key_size, layer.value_size)
        ]
        self.count = sum(self._sizes)
        self.in_widest_layer = max(map(operator.add, self._sizes[::2], self._sizes[1::2]))

    def of(self, packed: Tensor, sealed: bool, place: Place) -> Tensor:
        """One block as [channels, tokens]. Any thread may call it."""
        vectors = torch.empty(self.count, BLOCK_SIZE, dtype=torch.float32, device="cpu")
        own, first = self._rows(place, BLOCK_SIZE)
        turns = {rotation: rotation.between(own, first) for rotation in set(self.rotations) if rotation}
        for layer, rotation, stored, keys, values in self._by_layer(packed[None], sealed, vectors.T):
            k, v = _format(layer).unseal(*stored) if sealed else (stored[0].mT, stored[1])
            for target, source in ((keys, turns[rotation](k[0]) if rotation else k[0]), (values, v[0])):
                target.unflatten(1, (layer.kv_heads, -1)).copy_(source.transpose(0, 1))
        return vectors

    def packed(self, vectors: Tensor, sealed: bool, place: Place, room: Tensor) -> Tensor:
        """[tokens, channels] -> [blocks, bytes] in the `room`, for the holder of the engine's lock."""
        tokens, blocks = len(vectors), len(vectors) // BLOCK_SIZE
        self._positions.reserve(place.table_row + tokens)
        own, first = self._rows(place, tokens)
        moves = {
            rotation: rotation.move(first, own)._asdict() for rotation in set(self.rotations) if rotation
        }
        step = Step([0] * tokens, list(range(tokens)), [tokens], [list(range(blocks))], [])
        packed = room[: blocks * self._storage.packed_bytes(sealed, BLOCK_SIZE)].view(blocks, -1)
        for layer, rotation, stored, k, v in self._by_layer(packed, sealed, vectors):
            pools = (
                [vectors.new_empty(blocks, *part.shape) for part in layer.exact_parts] if sealed else stored
            )
            store = StoreKV(
                k=k, v=v, keys=pools[0], values=pools[1], step=step, **moves[rotation] if rotation else {}
            )
            native_ops().run(store, None, step) if native_backends() else store.reference()
            if sealed:
                stored[0].copy_(_format(layer).seal(pools[0].mT, pools[1]))
        return packed

    def _by_layer(
        self, packed: Tensor, sealed: bool, vectors: Tensor
    ) -> Iterator[tuple[LayerKV, Rotation | None, list[Tensor], Tensor, Tensor]]:
        """With views of the blocks' parts, and of the keys and values in [tokens, channels]."""
        pieces = vectors.split(self._sizes, 1)
        stored = self._stored(packed, sealed)
        return zip(self.layers, self.rotations, stored, pieces[::2], pieces[1::2], strict=True)

    def _stored(self, packed: Tensor, sealed: bool) -> Iterator[list[Tensor]]:
        """Views of each layer's parts, with a row for each block."""
        start = 0
        for layer in self.layers:
            views = []
            for part in filter(None, [layer.sealed_part] if sealed else layer.exact_parts):
                views.append(packed[:, start : start + part.nbytes].view(part.dtype).unflatten(1, part.shape))
                start += part.nbytes
            yield views

    def _rows(self, place: Place, tokens: int) -> tuple[Tensor, Tensor]:
        """Of the position table: the tokens' own, and that of position 0."""
        table, row = self._positions.rows, place.table_row
        return table[row : row + tokens].cpu(), table[row - place.position][None].cpu()


def _format(layer: LayerKV) -> SealedFormat:
    return SealedFormat(layer.bits, layer.key_size, layer.value_size)
