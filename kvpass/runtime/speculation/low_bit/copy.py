"""The copy's memory, filled from an earlier process's file or by rounding."""

import threading
import time
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from torch import Tensor

from kvpass.kernels.packed import PackedMatrix
from kvpass.kernels.plan import Var
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.speculation.low_bit.copy_decoder import CopyDecoder
from kvpass.runtime.speculation.low_bit.matrices import layouts_of, originals_of, rounding, sample_of
from kvpass.weights.packed_store import PackedStore


class Copy:
    """It keeps no decoder alive, and serves any whose matrices have the same shapes."""

    def __init__(self, originals: dict[Var, Tensor], is_stored: bool) -> None:
        self.sample, self._layouts = sample_of(originals), layouts_of(originals)
        self._store = PackedStore(self._layouts, f"a draft copy of {self.sample}" if is_stored else None)
        self.nbytes, self.is_whole = self._store.nbytes, False
        self.memory: Tensor | None = None
        self._decoders: WeakKeyDictionary[Decoder, CopyDecoder | None] = WeakKeyDictionary()
        self._rounding: Iterator[None] | None = None
        self._loading: threading.Thread | None = None

    def load(self) -> bool:
        """Looks for its file beside the steps. False while that goes on."""

        def read() -> None:
            self.memory = self._store.load()
            self.is_whole = self.memory is not None

        if self._loading is None and self._store.path:
            self._loading = threading.Thread(target=read, name="kvpass-draft-copy", daemon=True)
            self._loading.start()
        return not (self._loading and self._loading.is_alive())

    def round(self, decoder: Decoder, seconds: float) -> None:
        """For about so long. If it is interrupted, it begins again."""
        end, steps, self._rounding = time.perf_counter() + seconds, self._rounding, None
        if steps is None:
            self.memory = self._store.new_memory() if self.memory is None else self.memory
            steps = rounding(decoder, self._packed(originals_of(decoder)))
        for _ in steps:
            if time.perf_counter() >= end:
                self._rounding = steps
                return
        self.is_whole = True
        if self._store.path:
            threading.Thread(target=self._store.save, args=[self.memory], name="kvpass-draft-copy").start()

    def decoder_for(self, decoder: Decoder) -> CopyDecoder | None:
        if decoder not in self._decoders:
            fits = (originals := originals_of(decoder)) and layouts_of(originals) == self._layouts
            self._decoders[decoder] = CopyDecoder(decoder.backend, self._packed(originals)) if fits else None
        return self._decoders[decoder]

    def _packed(self, originals: dict[Var, Tensor]) -> dict[Var, PackedMatrix]:
        assert self.memory is not None
        return dict(zip(originals, self._store.matrices_in(self.memory).values(), strict=True))
