"""A full block to a payload about a twelfth of its 16-bit size, and nearly back."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache.compact import entropy
from kvpass.runtime.cache.compact.basis import Basis
from kvpass.runtime.cache.compact.channels import Channels
from kvpass.runtime.cache.index import Entry, Place
from kvpass.runtime.cache.storage import KVStorage
from kvpass.runtime.chunks.sources import SINK_TOKENS
from kvpass.weights.pages import new_pages
from kvpass.weights.threads import on_threads

# Enough to pay for reading the basis, and few enough that their vectors take little fresh memory.
_BLOCKS_TOGETHER = 4


class Codec:
    def __init__(self, storage: KVStorage, channels: Channels, basis: Basis) -> None:
        self.basis = basis
        self._storage = storage
        self._channels = channels
        _ = basis.packed  # now, so that no request waits for it
        self._sink_bytes = SINK_TOKENS * channels.count * torch.bfloat16.itemsize
        self.max_bytes = self._sink_bytes + entropy.max_bytes(len(basis.order) * BLOCK_SIZE)

    @torch.inference_mode()
    def encode(self, entry: Entry) -> bytes | None:
        """None if the block's KV has overflowed. Any thread may call it."""
        assert entry.place is not None
        packed = torch.from_numpy(self._storage.pack(entry.blocks, entry.sealed, BLOCK_SIZE))
        vectors, sink = self._channels.of(packed, entry.sealed, entry.place), b""
        if entry.place.position == 0:
            # Most heads give these most of their attention, and they are unlike all other tokens.
            sink = vectors[:, :SINK_TOKENS].bfloat16().contiguous().view(torch.int16).numpy().tobytes()
            vectors[:, :SINK_TOKENS] = self.basis.means[:, None]
        codes = self.basis.codes_of(vectors).numpy()
        return sink + entropy.encode(codes) if (np.abs(codes) <= entropy.LARGEST_CODE).all() else None

    def decode(self, payloads: Sequence[bytes], place: Place) -> Iterator[np.ndarray]:
        """The packed blocks that follow one another from this place, up to any that is damaged.

        Each lasts until the next is asked for.
        """
        # All runs share this room, as fresh pages are slow to write.
        tokens = min(len(payloads), _BLOCKS_TOGETHER) * BLOCK_SIZE
        room = [_floats(tokens, n) for n in (len(self.basis.order), self._channels.count)]
        sizes = (self._storage.packed_bytes(sealed, BLOCK_SIZE) for sealed in (False, True))
        packed = functools.partial(
            self._channels.packed, room=new_pages(max(1, tokens // BLOCK_SIZE * max(sizes)))
        )
        with suppress(entropy.Damaged):
            for first in range(0, len(payloads), _BLOCKS_TOGETHER):
                start = place.later(first * BLOCK_SIZE)
                run = list(payloads[first : first + _BLOCKS_TOGETHER])
                codes, vectors = (part[: len(run) * BLOCK_SIZE] for part in room)
                self._write_vectors(run, start.position == 0, codes, vectors)
                sealed = self._storage.is_quantised
                if sealed and start.position == 0:  # a text's first block never is
                    yield from packed(vectors[:BLOCK_SIZE], False, start).numpy()
                    vectors, start = vectors[BLOCK_SIZE:], start.later(BLOCK_SIZE)
                if vectors.numel():
                    yield from packed(vectors, sealed, start).numpy()

    def _write_vectors(self, payloads: list[bytes], has_sink: bool, codes: Tensor, vectors: Tensor) -> None:
        if has_sink:
            sink, payloads[0] = bytearray(payloads[0][: self._sink_bytes]), payloads[0][self._sink_bytes :]
        by_block = codes.numpy().reshape(len(payloads), BLOCK_SIZE, codes.shape[1])

        def write_codes(index: int) -> None:
            decoded = entropy.decode(payloads[index], len(self.basis.order), BLOCK_SIZE)
            self.basis.write_by_group(decoded, by_block[index])

        on_threads(write_codes, range(len(payloads)))
        self.basis.write_vectors(codes, vectors)
        if has_sink:
            vectors[:SINK_TOKENS] = torch.frombuffer(sink, dtype=torch.bfloat16).view(-1, SINK_TOKENS).T


def _floats(rows: int, columns: int) -> Tensor:
    count = rows * columns
    return new_pages(max(1, count) * torch.float32.itemsize).view(torch.float32)[:count].view(rows, columns)
