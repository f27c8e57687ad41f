"""A block for each BLOCK_SIZE tokens. With `kv=`, tokens go to an exact block, and it is sealed when full."""

from collections import Counter
from collections.abc import Iterable, Sequence

from kvpass.kernels.step import BLOCK_SIZE, Step, blocks_for
from kvpass.runtime.cache.budget import Budget
from kvpass.runtime.cache.groups.group import StateGroup
from kvpass.runtime.cache.index import Entry
from kvpass.runtime.cache.pool import NULL_BLOCK
from kvpass.runtime.cache.storage import BlockTable
from kvpass.runtime.request import Request


class FullAttention(StateGroup):
    def __init__(self, number: int, budget: Budget) -> None:
        self._number, self._budget, self._storage = number, budget, budget.storage
        self._block_bytes = budget.storage.block_bytes[number]
        self.reset(())

    def reset(self, entries: Iterable[Entry]) -> None:
        self.tables: dict[Request, BlockTable] = {}
        self._shared: dict[Request, dict[int, Entry]] = {}  # which of its blocks are an entry's
        self._holders: Counter[Entry] = Counter()
        for entry in entries:
            self._set_idle(entry, True)

    def first_block(self, request: Request, position: int) -> int:
        return 0

    def serves(self, request: Request, entries: Sequence[Entry]) -> int:
        served = run_start = 0
        for count, entry in enumerate(entries, 1):
            if not entry.blocks[self._number]:
                run_start = count
            elif not run_start or self.first_block(request, count * BLOCK_SIZE) >= run_start:
                served = count
        return served

    def attach(self, request: Request, entries: Sequence[Entry]) -> None:
        table = self.tables[request] = BlockTable([NULL_BLOCK] * len(entries), [NULL_BLOCK] * len(entries))
        first = self.first_block(request, len(entries) * BLOCK_SIZE)
        self._shared[request] = dict(enumerate(entries[first:], first))
        self.hold(entries[first:])
        for index, entry in self._shared[request].items():
            table[entry.sealed][index] = entry.blocks[self._number]

    def needs(self, request: Request, end: int, reserved: int) -> int:
        return sum(self._block_bytes[sealed] for sealed, _ in self._missing(request, end, reserved))

    def allocate(self, request: Request, end: int, reserved: int) -> None:
        table = self.tables[request]
        for sealed, index in self._missing(request, end, reserved):
            for numbers in table:
                numbers += [NULL_BLOCK] * (index + 1 - len(numbers))
            table[sealed][index] = self._budget.allocate(self._number, sealed)

    def _missing(self, request: Request, end: int, reserved: int) -> list[tuple[bool, int]]:
        table, first, kept = self.tables[request], request.computed // BLOCK_SIZE, max(end, reserved)
        is_quantised = self._storage.is_quantised
        wanted = [(False, index) for index in range(first, blocks_for(end if is_quantised else kept))]
        # A text's first block is never sealed.
        wanted += [(True, index) for index in range(max(1, first), is_quantised * kept // BLOCK_SIZE)]
        return [(sealed, i) for sealed, i in wanted if i >= len(table.exact) or not table[sealed][i]]

    def add_to(self, step: Step, request: Request, rows: range) -> None:
        exact, sealed = self.tables[request]
        step.blocks.append(exact)
        step.sealed_blocks.append(sealed)

    def keep_draft(self, request: Request, root: int, path: list[int]) -> None:
        index, slot = divmod(root, BLOCK_SIZE)
        if moves := {slot + depth: slot + node for depth, node in enumerate(path) if node != depth}:
            self._storage.move_slots(self._number, self.tables[request].exact[index], moves)

    def rewind(self, request: Request, length: int) -> int:
        # A window does not slide back.
        return length * (self.first_block(request, length) == self.first_block(request, request.computed))

    def publish(self, request: Request, index: int, entry: Entry) -> None:
        numbers = self.tables[request][entry.sealed]
        self.hold([entry])
        if theirs := entry.blocks[self._number]:
            self._budget.free(self._number, entry.sealed, numbers[index])
            numbers[index] = theirs
        entry.blocks[self._number], self._shared[request][index] = numbers[index], entry

    def advance(self, request: Request, filled: range) -> None:
        table = self.tables[request]
        for index in filled:
            if table.sealed[index]:
                self._free(table, False, index)
        first = self.first_block(request, filled.start * BLOCK_SIZE)
        self._drop(request, range(first, self.first_block(request, request.computed)))

    def trim(self, request: Request) -> None:
        table, count = self.tables[request], blocks_for(request.computed)
        self._drop(request, range(count, len(table.exact)))
        del table.exact[count:], table.sealed[count:]
        if request.computed % BLOCK_SIZE:
            self._free(table, True, count - 1)

    def own_bytes(self, request: Request) -> int:
        return sum(self._block_bytes[sealed] for sealed, _ in self._own(request))

    def fork(self, parent: Request, child: Request) -> None:
        theirs = self.tables[parent]
        table = self.tables[child] = BlockTable(theirs.exact.copy(), theirs.sealed.copy())
        self._shared[child] = self._shared[parent].copy()
        self.hold(self._shared[child].values())
        for sealed, index in self._own(parent):
            table[sealed][index] = self._budget.allocate(self._number, sealed)
            self._storage.copy(self._number, sealed, theirs[sealed][index], table[sealed][index])

    def _own(self, request: Request) -> list[tuple[bool, int]]:
        table, shared = self.tables[request], self._shared[request]
        indices = [index for index in range(len(table.exact)) if index not in shared]
        return [(sealed, index) for index in indices for sealed in (False, True) if table[sealed][index]]

    def release(self, request: Request) -> None:
        self._drop(request, range(len(self.tables[request].exact)))
        del self.tables[request], self._shared[request]

    def _drop(self, request: Request, indices: range) -> None:
        table, shared = self.tables[request], self._shared[request]
        for index in indices:
            if entry := shared.pop(index, None):
                self.let_go([entry])
                table[entry.sealed][index] = NULL_BLOCK
            self._free(table, False, index)
            self._free(table, True, index)

    def _free(self, table: BlockTable, sealed: bool, index: int) -> None:
        if number := table[sealed][index]:
            table[sealed][index] = NULL_BLOCK
            self._budget.free(self._number, sealed, number)

    def hold(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry not in self._holders:
                self._set_idle(entry, False)
            self._holders[entry] = self._holders.get(entry, 0) + 1

    def let_go(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if others := self._holders.pop(entry) - 1:
                self._holders[entry] = others
            else:
                self._set_idle(entry, True)

    def evict(self, entry: Entry) -> None:
        self._set_idle(entry, False)
        if number := entry.blocks[self._number]:
            entry.blocks[self._number] = NULL_BLOCK
            self._budget.free(self._number, entry.sealed, number)

    def _set_idle(self, entry: Entry, is_idle: bool) -> None:
        if entry.blocks[self._number]:
            self._budget.idle_bytes += self._block_bytes[entry.sealed] * (1 if is_idle else -1)

    def kept_by(self, entry: Entry) -> tuple[bool, int]:
        return entry.sealed, entry.blocks[self._number]

    def footprint(self, request: Request, length: int) -> int:
        exact, sealed = self._block_bytes
        if not sealed or length <= BLOCK_SIZE:
            return blocks_for(length) * exact
        # The first block is exact, and so is the open one, which needs a sealed one for its last token.
        return 2 * exact + (length // BLOCK_SIZE - 1) * sealed
