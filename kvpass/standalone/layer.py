"""One layer of a `KVCache`: a list of blocks that are replaced but never changed, so clones share them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from kvpass.errors import KVPassError
from kvpass.kernels.sealed import SealedFormat
from kvpass.kernels.step import BLOCK_SIZE, blocks_for


class KV(NamedTuple):
    keys: Tensor  # [batch, kv_heads, tokens, size], as are the values
    values: Tensor

    def part(self, start: int, end: int | None = None) -> "KV":
        return KV(self.keys[:, :, start:end], self.values[:, :, start:end])

    def like(self, other: "KV") -> "KV":
        return KV(self.keys.to(other.keys), self.values.to(other.values))

    @staticmethod
    def join(*parts: "KV") -> "KV":
        return KV(*(torch.cat(tensors, dim=2) for tensors in zip(*parts, strict=True)))


class BlockLayer(CacheLayerMixin):
    is_sliding = False
    is_croppable = True

    # Not the base's, which would assign `keys` and `values`.
    def __init__(self, bits: int, max_length: int | None) -> None:
        self._bits = bits
        self._max_length = max_length
        self.reset()

    def reset(self) -> None:
        self._length = 0
        self._blocks: list[KV | Tensor] = []  # a sealed one is [batch, kv_heads, bytes of a record]
        self._empty: KV | None = None  # no tokens, in the shape, dtype and place of the first that came

    @property
    def is_initialized(self) -> bool:
        return self._empty is not None

    @property
    def keys(self) -> Tensor | None:
        return self.read().keys if self._empty else None

    @property
    def values(self) -> Tensor | None:
        return self.read().values if self._empty else None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for block in self._blocks for tensor in _tensors_of(block))

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self._empty = KV(*(x.new_empty(*x.shape[:2], 0, x.shape[3]) for x in (key_states, value_states)))

    def get_seq_length(self) -> int:
        return self._length

    def get_max_length(self) -> int:
        return -1 if self._max_length is None else self._max_length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length + query_length, 0

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        joined = self.read_with(new := KV(key_states, value_states))
        self.write(self._length, new)
        return joined

    def read(self, length: int | None = None) -> KV:
        length = self._length if length is None else length
        return KV.join(*self._opened(self._blocks[: blocks_for(length)])).part(0, length)

    def read_with(self, new: KV) -> KV:
        self._check(new)
        earlier = self._opened(self._blocks) if self._empty else []
        return KV.join(*(block.like(new) for block in earlier), new)

    def write(self, position: int, new: KV) -> None:
        self._check(new)
        if self._max_length is not None and (end := position + new.keys.shape[2]) > self._max_length:
            raise KVPassError(
                f"The cache would hold {end} tokens, but its max_length is {self._max_length}. "
                "Crop or reset it, or make one with a greater max_length."
            )
        if self._empty is None:
            self.lazy_initialization(*new)
        assert self._empty is not None
        if not (count := new.keys.shape[2]):
            return
        first, offset = divmod(position, BLOCK_SIZE)
        last = blocks_for(position + count)
        old = KV.join(*self._opened(self._blocks[first:last]))
        run = KV.join(old.part(0, offset), new.like(self._empty), old.part(offset + count))
        parts = (run.part(i * BLOCK_SIZE, (i + 1) * BLOCK_SIZE) for i in range(last - first))
        blocks = [self._stored(index, part) for index, part in enumerate(parts, first)]
        self._blocks = [*self._blocks[:first], *blocks, *self._blocks[last:]]
        self._length = max(self._length, position + count)

    def truncate(self, length: int) -> None:
        if length < self._length:
            full, rest = divmod(length, BLOCK_SIZE)
            reopened = [KV.join(self._opened([self._blocks[full]])[-1].part(0, rest))] if rest else []
            self._blocks, self._length = [*self._blocks[:full], *reopened], length

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise KVPassError(
                f"As in transformers, crop(-n) removes n tokens, but it got {tokens_to_remove}. "
                f"To keep the first {tokens_to_remove}, call truncate({tokens_to_remove})."
            )
        self.truncate(max(0, self._length + int(tokens_to_remove)))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._change_rows(lambda x: x[torch.as_tensor(beam_idx, device=x.device)])

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change_rows(lambda x: x.repeat_interleave(repeats, dim=0))

    def _change_rows(self, change: Callable[[Tensor], Tensor]) -> None:
        if self._empty:
            blocks = [KV(*map(change, b)) if isinstance(b, KV) else change(b) for b in self._blocks]
            self._blocks, self._empty = blocks, KV(*map(change, self._empty))

    def _stored(self, index: int, block: KV) -> KV | Tensor:
        if self._bits and index > 0 and block.keys.shape[2] == BLOCK_SIZE:
            return _format_of(self._bits, block).seal(block.keys.detach(), block.values.detach())
        return KV.join(block)  # a copy, or it would keep the whole run alive

    def _opened(self, blocks: list[KV | Tensor]) -> list[KV]:
        """A run of blocks as dense pieces, after an empty one. The sealed ones always lie together."""
        assert self._empty is not None
        pieces = [block for block in blocks if isinstance(block, KV)]
        if sealed := [block for block in blocks if isinstance(block, Tensor)]:
            dense = _format_of(self._bits, self._empty).unseal(torch.stack(sealed, dim=2))
            opened = KV(*(x.flatten(2, 3) for x in dense)).like(self._empty)
            pieces.insert(isinstance(blocks[0], KV), opened)
        return [self._empty, *pieces]

    def _check(self, new: KV) -> None:
        for given, stored in zip(new, self._empty or new, strict=True):
            expected = [*(self._empty or new).keys.shape[:2], new.keys.shape[2], stored.shape[3]]
            if list(given.shape) != expected:
                raise KVPassError(
                    f"The cache expects the shape {expected}, but got {list(given.shape)}. "
                    "Call reset() before using it for another batch size or model."
                )


def _tensors_of(block: KV | Tensor) -> tuple[Tensor, ...]:
    return block if isinstance(block, KV) else (block,)


def _format_of(bits: int, like: KV) -> SealedFormat:
    return SealedFormat(bits, like.keys.shape[3], like.values.shape[3])
