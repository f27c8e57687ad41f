"""One layer of a `KVCache`: a list of blocks that are replaced but never changed, so clones share them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from kvpass.errors import KVPassError
from kvpass.hf.kv_cache import handles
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


class _Contents(NamedTuple):
    blocks: list[KV | Tensor]  # a sealed one is [batch, kv_heads, bytes of a record]
    empty: KV  # no tokens, in the shape, dtype and place of the first that came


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
        self._handle: Tensor | None = None  # for its contents

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_blocks": self._blocks, "_empty": self._empty}
        return {name: value for name, value in state.items() if name != "_handle"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._bits, self._max_length, self._length = state["_bits"], state["_max_length"], state["_length"]
        self._handle = state["_empty"] and handles.wrap(_Contents(state["_blocks"], state["_empty"]))

    @property
    def is_initialized(self) -> bool:
        return self._handle is not None

    @property
    def _blocks(self) -> list[KV | Tensor]:
        return [] if self._handle is None else handles.unwrap(self._handle).blocks

    @_blocks.setter
    def _blocks(self, blocks: list[KV | Tensor]) -> None:
        self._handle = handles.wrap(_Contents(blocks, self._empty))

    @property
    def _empty(self) -> Any:  # a KV, once it is initialised
        return None if self._handle is None else handles.unwrap(self._handle).empty

    @property
    def keys(self) -> Tensor | None:
        return self.read().keys if self._empty else None

    @property
    def values(self) -> Tensor | None:
        return self.read().values if self._empty else None

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for block in self._blocks for x in (block if isinstance(block, KV) else [block]))

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        empty = KV(*(x.new_empty(*x.shape[:2], 0, x.shape[3]) for x in (key_states, value_states)))
        self._handle = handles.wrap(_Contents([], empty))

    def get_seq_length(self) -> int:
        return self._length

    def get_max_length(self) -> int:
        return -1 if self._max_length is None else self._max_length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length + query_length, 0

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not torch.compiler.is_compiling():
            return self._append(KV(key_states, value_states))
        if key_states.requires_grad or value_states.requires_grad:
            return torch.compiler.disable(self._append)(KV(key_states, value_states))
        settings = self._length, self._bits, self._max_length
        keys, values, self._handle = _append_in_a_graph(key_states, value_states, self._handle, *settings)
        self._length += key_states.shape[2]
        return keys, values

    def _append(self, new: KV) -> KV:
        joined = self.read_with(new)
        self.write(self._length, new)
        return joined

    def read(self, length: int | None = None) -> KV:
        length = self._length if length is None else length
        return KV.join(*self._unsealed(self._blocks[: blocks_for(length)])).part(0, length)

    def read_with(self, new: KV) -> KV:
        self._check(new)
        earlier = self._unsealed(self._blocks) if self._empty else []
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
        if not (count := new.keys.shape[2]):
            return
        first, offset = divmod(position, BLOCK_SIZE)
        last = blocks_for(position + count)
        old = KV.join(*self._unsealed(self._blocks[first:last]))
        run = KV.join(old.part(0, offset), new.like(self._empty), old.part(offset + count))
        parts = (run.part(i * BLOCK_SIZE, (i + 1) * BLOCK_SIZE) for i in range(last - first))
        blocks = [self._stored(index, part) for index, part in enumerate(parts, first)]
        self._blocks = [*self._blocks[:first], *blocks, *self._blocks[last:]]
        self._length = max(self._length, position + count)

    def truncate(self, length: int) -> None:
        if length < self._length:
            full, rest = divmod(length, BLOCK_SIZE)
            reopened = [KV.join(self._unsealed([self._blocks[full]])[-1].part(0, rest))] if rest else []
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
            self._handle = handles.wrap(_Contents(blocks, KV(*map(change, self._empty))))

    def _stored(self, index: int, block: KV) -> KV | Tensor:
        if self._bits and index > 0 and block.keys.shape[2] == BLOCK_SIZE:
            return _format_of(self._bits, block).seal(block.keys.detach(), block.values.detach())
        return KV.join(block)  # a copy, or it would keep the whole run alive

    def _unsealed(self, blocks: list[KV | Tensor]) -> list[KV]:
        """A run of blocks as dense pieces, after an empty one. The sealed ones always lie together."""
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


@torch.library.custom_op("kvpass::append_to_cache", mutates_args=())
def _append_in_a_graph(
    keys: Tensor, values: Tensor, handle: Tensor | None, length: int, bits: int, max_length: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """One op to `torch.compile`, whatever blocks there are. It returns a handle for the new ones."""
    layer = BlockLayer(bits, max_length)
    layer._handle, layer._length = handle, length
    joined = layer._append(KV(keys, values))
    assert layer._handle is not None
    # Wrapped again, as an op may not return its input, and with no new tokens that is what the layer holds.
    return joined.keys.contiguous(), joined.values.contiguous(), handles.wrap(handles.unwrap(layer._handle))


@_append_in_a_graph.register_fake
def _(keys: Tensor, values: Tensor, handle: Tensor | None, length: int, *_: Any) -> tuple[Tensor, ...]:
    joined = (x.new_empty(*x.shape[:2], length + x.shape[2], x.shape[3]) for x in (keys, values))
    return *joined, handles.empty()


def _format_of(bits: int, like: KV) -> SealedFormat:
    return SealedFormat(bits, like.keys.shape[3], like.values.shape[3])
