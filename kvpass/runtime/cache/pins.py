"""Texts that are never evicted."""

from collections.abc import Sequence

from kvpass.kernels.step import blocks_for
from kvpass.runtime.cache.groups.group import StateGroup
from kvpass.runtime.cache.index import Entry, PrefixIndex
from kvpass.runtime.cache.prefix import Prefix, block_tokens
from kvpass.runtime.cache.storage import KVStorage
from kvpass.runtime.request import Request

# The entries of a text, and for each group those whose state it needs to go on.
_Pin = tuple[list[Entry], list[list[Entry]]]


class Pins:
    def __init__(self, index: PrefixIndex, groups: Sequence[StateGroup], storage: KVStorage) -> None:
        self._index, self._groups, self._storage = index, groups, storage
        self._pins: dict[Prefix, _Pin] = {}

    @property
    def nbytes(self) -> int:
        held = {(n, e) for _, pin in self._pins.values() for n, entries in enumerate(pin) for e in entries}
        blocks = ((n, *self._groups[n].kept_by(entry)) for n, entry in held)
        return sum(self._storage.block_bytes[n][kind] for n, kind, number in blocks if number)

    def add(self, request: Request, entries: list[Entry]) -> None:
        last = len(request.tokens) - 1
        self._hold(pin := (entries, [entries[group.first_block(request, last) :] for group in self._groups]))
        self.remove(request)
        self._pins[_name_of(request)] = pin

    def remove(self, request: Request) -> bool:
        if (pin := self._pins.pop(_name_of(request), None)) is None:
            return False
        self._index.let_go(pin[0])
        for group, entries in zip(self._groups, pin[1], strict=True):
            group.let_go(entries)
        return True

    def clear(self) -> None:
        self._pins.clear()

    def hold_again(self) -> None:
        """After the index and the groups have been reset."""
        for pin in self._pins.values():
            self._hold(pin)

    def _hold(self, pin: _Pin) -> None:
        self._index.hold(pin[0])
        for group, entries in zip(self._groups, pin[1], strict=True):
            group.hold(entries)


def _name_of(request: Request) -> Prefix:
    runs = (block_tokens(request.tokens, index) for index in range(blocks_for(len(request.tokens))))
    return Prefix.empty(b"", request.salt).then(b"".join(runs))
