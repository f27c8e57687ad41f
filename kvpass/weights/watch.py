"""Tells whether any value of some tensors or files has changed, by whatever route. Nothing is sampled.

Where Linux can say which pages were written, that is all it takes. Anything else is hashed again.
"""

import ctypes
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from kvpass.kernels.triton.target import obstacle as triton_obstacle
from kvpass.upstream.torch_private import version_of
from kvpass.weights.file_stamp import FileStamp
from kvpass.weights.packed_tensor import PackedTensor, file_matrix_of, place_of
from kvpass.weights.page_tables import Span
from kvpass.weights.read_only import ReadOnlyTensor
from kvpass.weights.threads import on_threads
from kvpass.weights.written_pages import PageWatch

# Some forward passes write a small buffer back unchanged, so its version counter says nothing.
_SMALL = 1 << 14
_HASHED_AT_ONCE = 4 << 20


class Watch:
    """It keeps no tensor alive. Safe for several threads."""

    def __init__(self, tensors: Sequence[Tensor], files: Sequence[str] = ()) -> None:
        self._places, self._files = list(map(_place, tensors)), files
        self._is_editable = [_editable(tensor) is not None for tensor in tensors]
        plain = self._plain(tensors)
        self._spans = _merged(_span(tensor) for tensor in plain if tensor.is_cpu)
        # A device writes to pinned memory past the page tables.
        self._quiet = _merged(_span(tensor) for tensor in plain if tensor.is_cpu and not tensor.is_pinned())
        self._start(plain)

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        """Whether these lie where the first ones did, with the same values."""
        with self._kept(tensors) as plain:
            return plain is not None and self._has_values(plain)

    def follow(self, tensors: Sequence[Tensor]) -> bool | None:
        """Whether they have new values, which it holds for from now on. None if they lie elsewhere."""
        with self._kept(tensors) as plain:
            if plain is None:
                return None
            if has_changed := not self._has_values(plain):
                self._start(plain)
            return has_changed

    @contextmanager
    def _kept(self, tensors: Sequence[Tensor]) -> Iterator[list[Tensor] | None]:
        """Another thread may give a tensor new memory while the old is being read."""
        is_there = list(map(_place, tensors)) == self._places
        plain = self._plain(tensors) if is_there else []
        storages = [tensor.untyped_storage() for tensor in plain]
        is_there = is_there and list(map(Tensor.data_ptr, plain)) == self._addresses
        yield plain if is_there else None
        del storages

    def _plain(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [t.stored if isinstance(t, PackedTensor) else t for t in compress(tensors, self._is_editable)]  # type: ignore[misc]

    def _start(self, plain: list[Tensor]) -> None:
        self._digests: list[object] | None = None  # if this is interrupted, it does not hold
        self._addresses, self._versions = list(map(Tensor.data_ptr, plain)), _versions(plain)
        self._pages = PageWatch(self._quiet)
        self._hashed = [_memory_at(span) for span in _without(self._spans, self._pages.spans)]
        self._stamps = {path: FileStamp(path) for path in self._files}
        self._digests = self._current_digests(plain)

    def _has_values(self, plain: list[Tensor]) -> bool:
        is_same = _versions(plain) == self._versions and not self._pages.is_written()
        is_same = is_same and all(stamp.holds() for stamp in self._stamps.values())
        return is_same and self._current_digests(plain) == self._digests

    def _current_digests(self, plain: list[Tensor]) -> list[object]:
        on_devices: defaultdict[torch.device, list[Tensor]] = defaultdict(list)
        for tensor in (tensor for tensor in plain if not tensor.is_cpu):
            on_devices[tensor.device].append(tensor)
        return [
            _memory_digests(self._hashed),
            [_device_digests(tensors, device) for device, tensors in on_devices.items()],
            [_file_digest(path) for path, stamp in self._stamps.items() if not stamp.is_reliable],
        ]


def _place(tensor: Tensor) -> tuple[object, ...]:
    if type(tensor) is not torch.nn.Parameter or tensor.is_nested or tensor.layout != torch.strided:
        if isinstance(tensor, PackedTensor):
            return place_of(tensor), tensor.dtype, tensor.shape, tensor.device, file_matrix_of(tensor)
        if not _has_plain_storage(tensor):
            return type(tensor), *((tensor.dtype, tensor.shape) if _has_shape(tensor) else ())
    return tensor.data_ptr(), tensor.untyped_storage().nbytes(), tensor.stride(), tensor.dtype, tensor.shape


def _versions(plain: list[Tensor]) -> list[int]:
    return [version_of(tensor) for tensor in plain if tensor.numel() > _SMALL]


def _editable(tensor: Tensor) -> Tensor | None:
    """Quantised bytes cannot be written to, and whatever reads a file of weights watches it."""
    stored = tensor.stored if isinstance(tensor, PackedTensor) else tensor
    return stored if isinstance(stored, Tensor) and _has_plain_storage(stored) else None


def can_be_watched(tensor: Tensor) -> bool:
    return isinstance(tensor, ReadOnlyTensor) or _has_plain_storage(tensor) or not tensor.numel()


def _has_shape(tensor: Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and not tensor.is_nested


def _has_plain_storage(tensor: Tensor) -> bool:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or not _has_shape(tensor):
        return False
    return tensor.layout == torch.strided and tensor.data_ptr() != 0 and tensor.numel() > 0


def _extent(tensor: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _span(tensor: Tensor) -> Span:
    storage = tensor.untyped_storage()
    end = tensor.data_ptr() + _extent(tensor) * tensor.element_size()
    return Span(tensor.data_ptr(), min(end, storage.data_ptr() + storage.nbytes()))


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and span.start <= merged[-1].end:
            merged[-1] = Span(merged[-1].start, max(span.end, merged[-1].end))
        elif span.start < span.end:
            merged.append(span)
    return merged


def _without(spans: list[Span], inner: list[Span]) -> Iterator[Span]:
    """What is left of them, in short pieces."""
    edges = sorted(edge for span in (*spans, *inner) for edge in span)
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        yield from Span(start, end).pieces(_HASHED_AT_ONCE)


def _memory_at(span: Span) -> memoryview:
    return memoryview((ctypes.c_char * (span.end - span.start)).from_address(span.start))


def _memory_digests(pieces: list[memoryview]) -> list[bytes]:
    large = [piece for piece in pieces if 8 * len(piece) > _HASHED_AT_ONCE]
    small = [xxhash.xxh3_128_digest(piece) for piece in pieces if 8 * len(piece) <= _HASHED_AT_ONCE]
    return [*small, *on_threads(_digest_unlocked, large)]


def _digest_unlocked(piece: memoryview) -> bytes:
    (state := xxhash.xxh3_128()).update(piece)  # which lets other threads run
    return state.digest()


def _device_digests(tensors: list[Tensor], device: torch.device) -> list[object]:
    runs = [tensor.detach().as_strided([_extent(tensor)], [1]).view(torch.uint8) for tensor in tensors]
    if triton_obstacle(device):
        return [xxhash.xxh3_128_digest(run.cpu().numpy().data) for run in runs]
    from kvpass.kernels.triton.digest import digests  # Triton is optional

    return list(digests(runs))


def _file_digest(path: str) -> bytes | None:
    state = xxhash.xxh3_128()
    try:
        with Path(path).open("rb") as file:
            while piece := file.read(_HASHED_AT_ONCE):
                state.update(piece)
    except OSError:
        return None
    return state.digest()
