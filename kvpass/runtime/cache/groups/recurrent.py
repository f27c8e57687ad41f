"""A request has one state, which its steps overwrite. It starts from a checkpoint, and leaves some behind.

A draft's tokens read the state without writing it. Their inputs go to a log, and those that the text takes
are replayed from there.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvpass.kernels.step import BLOCK_SIZE, CARRIED, NOWHERE, ZEROS, Step, Visit
from kvpass.runtime.cache.budget import Budget, Shortage
from kvpass.runtime.cache.groups.checkpoints import Checkpoints, is_needed, is_useful
from kvpass.runtime.cache.groups.group import StateGroup
from kvpass.runtime.cache.index import Entry
from kvpass.runtime.cache.pool import NULL_BLOCK
from kvpass.runtime.cache.state_storage import LOG, STATE, StateStorage
from kvpass.runtime.request import Request


class _Planned(NamedTuple):
    """A checkpoint that the running step makes."""

    block: int
    is_spare: bool


@dataclass
class _Live:
    """Places in its text are counts of full blocks."""

    block: int = NULL_BLOCK  # of its state after all its computed tokens
    log: list[int] = field(default_factory=list)  # a block for each node of a draft, but the root
    wanted: set[int] = field(default_factory=set)  # where another text parts from it
    planned: dict[int, _Planned] = field(default_factory=dict)
    own: list[Entry] = field(default_factory=list)  # checkpoints whose age counts from its end
    of_reply: dict[int, Entry] = field(default_factory=dict)  # checkpoints that thin out as it grows
    saved_block: int = NULL_BLOCK  # of the state that it may go back to
    saved_tokens: int = 0


class Recurrent(StateGroup):
    def __init__(
        self,
        number: int,
        budget: Budget,
        states: StateStorage,
        checkpoints: Checkpoints,
        has_room: Callable[[int, bool], bool],  # for so many bytes, with or without evicting
        keeps_texts: bool,
    ) -> None:
        self.checkpoints, self._has_room, self._keeps_texts = checkpoints, has_room, keeps_texts
        self._number, self._budget, self._storage, self.states = number, budget, budget.storage, states
        self._state_bytes, self._log_bytes = budget.storage.block_bytes[number]
        self._live: dict[Request, _Live] = {}

    def block_of(self, request: Request) -> int:
        return self._live[request].block

    def want(self, request: Request, blocks: int) -> None:
        """It is to leave a checkpoint after so many blocks."""
        self._live[request].wanted.add(blocks)

    def keep_state(self, request: Request, entry: Entry) -> None:
        """As the checkpoint of the entry that the request has just come to."""
        if self._has_room(self._state_bytes, True):
            self.checkpoints.add(entry, self._copy_of(self.block_of(request)), is_spare=False)
            self._adopt(request, entry)

    def first_block(self, request: Request, position: int) -> int:
        """A pin also holds the checkpoint before its last, for a prompt that rewrites its end."""
        return max(0, position // BLOCK_SIZE - 2)

    def serves(self, request: Request, entries: Sequence[Entry]) -> int:
        return next((n for n in range(len(entries), 0, -1) if entries[n - 1] in self.checkpoints.of), 0)

    def attach(self, request: Request, entries: Sequence[Entry]) -> None:
        """If their last has no checkpoint, the caller has to fill in the state."""
        checkpoints, live = self.checkpoints, self._live.setdefault(request, _Live())
        if not entries or (last := entries[-1]) not in checkpoints.of:
            return
        # KV is of no use without its checkpoint, so it counts only the uses that this does. A chat's next
        # turn is not one of them, or old turns would outlast new ones.
        checkpoints.of[last].uses += request.reuse is None
        checkpoints.spare.pop(last, None)
        for entry in entries:
            entry.uses = max(1, entry.uses - 1, checkpoints.of[last].uses)
        checkpoints.hold([last])
        has_room = self._has_room(self._state_bytes, True)
        checkpoints.let_go([last])
        if not has_room and checkpoints.is_held(last):
            raise Shortage
        live.block = self._copy_of(checkpoints.of[last].blocks[0]) if has_room else checkpoints.take(last)
        self._adopt(request, last)

    def _adopt(self, request: Request, entry: Entry) -> None:
        self._live[request].own.append(entry)
        self.checkpoints.touch(entry, is_running=entry not in self.checkpoints.spare)

    def needs(self, request: Request, end: int, reserved: int) -> int:
        return 0 if self._live[request].block else self._state_bytes

    def allocate(self, request: Request, end: int, reserved: int) -> None:
        live = self._live[request]
        live.block = live.block or self._budget.allocate(self._number, STATE)

    def fit_draft(self, request: Request, nodes: int) -> int:
        log = self._live[request].log
        while len(log) < nodes - 1 and self._has_room(self._log_bytes, True):
            log.append(self._budget.allocate(self._number, LOG))
        return min(nodes, 1 + len(log))

    def shrink(self, request: Request) -> None:
        live = self._live[request]
        while live.log:
            self._budget.free(self._number, LOG, live.log.pop())
        if live.saved_block:
            self._budget.free(self._number, STATE, live.saved_block)
            live.saved_block, live.saved_tokens = NULL_BLOCK, 0

    def add_to(self, step: Step, request: Request, rows: range) -> None:
        live, known = self._live[request], step.parents[rows.start : rows.stop].count(-1)
        step.visits.append(
            [*self._plan_visits(request, rows[:known]), *_tree(step.parents, rows[known:], live.block)]
        )
        step.logs += [NOWHERE] * known + live.log[: len(rows) - known]

    def keep_draft(self, request: Request, root: int, path: list[int]) -> None:
        if logged := [self._live[request].log[node - 1] for node in path[1:]]:
            count, visits = len(logged), self._plan_visits(request, range(len(logged)))
            self.states.replay(Step(logged, [0] * count, [count], [], [], visits=[visits]))

    def _plan_visits(self, request: Request, rows: range) -> list[Visit]:
        """Those of the request's next tokens. It takes blocks for the states that they save."""
        live, start = self._live[request], request.computed
        stores, end = [NOWHERE] * len(rows), start + len(rows)
        if start <= request.rewinds_to < end and request.rewinds_to and self._can_save(live):
            live.saved_tokens = request.rewinds_to
            if live.saved_tokens == start:
                self._storage.copy(self._number, STATE, live.block, live.saved_block)
            else:
                stores[live.saved_tokens - start - 1] = live.saved_block
        last = min(end, request.shared_tokens) // BLOCK_SIZE if self._keeps_texts else 0
        for blocks in range(last, start // BLOCK_SIZE, -1):
            if stores[at := blocks * BLOCK_SIZE - start - 1] == NOWHERE:
                stores[at] = self._plan(request, blocks)
        stores[-1] = live.block  # if a checkpoint stands there, `publish` copies it
        loads = [live.block if start else ZEROS, *[CARRIED] * (len(rows) - 1)]
        return list(map(Visit, rows, loads, stores))

    def _can_save(self, live: _Live) -> bool:
        if not live.saved_block and self._has_room(self._state_bytes, True):
            live.saved_block = self._budget.allocate(self._number, STATE)
        return bool(live.saved_block)

    def _plan(self, request: Request, blocks: int) -> int:
        live, length = self._live[request], len(request.tokens)
        is_prompt = request.logits is None
        needed = blocks in live.wanted or (
            is_needed(blocks, length) if is_prompt else blocks == length // BLOCK_SIZE
        )
        evicts = needed or self.checkpoints.may_evict_for_spare(len(live.planned))
        if not ((needed or is_useful(blocks, length)) and self._has_room(self._state_bytes, evicts)):
            return NOWHERE
        live.planned[blocks] = _Planned(self._budget.allocate(self._number, STATE), is_spare=not needed)
        return live.planned[blocks].block

    def publish(self, request: Request, index: int, entry: Entry) -> None:
        live, blocks = self._live[request], index + 1
        if (planned := live.planned.pop(blocks, None)) is None:
            return
        if blocks * BLOCK_SIZE == request.computed:
            self._storage.copy(self._number, STATE, live.block, planned.block)
        is_new = entry not in self.checkpoints.of
        self.checkpoints.add(entry, *planned)
        self._adopt(request, entry)
        if request.logits is not None:
            self._thin_out(live, request.computed)
            live.of_reply |= {blocks: entry} if is_new and blocks not in live.wanted else {}

    def _thin_out(self, live: _Live, tokens: int) -> None:
        checkpoints = self.checkpoints
        for blocks, entry in list(live.of_reply.items()):
            if entry not in checkpoints.of or checkpoints.of[entry].uses or checkpoints.is_held(entry):
                del live.of_reply[blocks]
            elif is_useful(blocks, tokens):
                checkpoints.spare[entry] = None
                checkpoints.touch(entry)
            else:
                checkpoints.evict(live.of_reply.pop(blocks))

    def advance(self, request: Request, filled: range) -> None:
        self._drop_planned(self._live[request])

    def _drop_planned(self, live: _Live) -> None:
        """Those that are left have not been published."""
        while live.planned:
            self._budget.free(self._number, STATE, live.planned.popitem()[1].block)

    def rewind(self, request: Request, length: int) -> int:
        live = self._live[request]
        if not 0 < live.saved_tokens <= length:
            return 0
        self._storage.copy(self._number, STATE, live.saved_block, live.block)
        return live.saved_tokens

    def own_bytes(self, request: Request) -> int:
        return self._state_bytes

    def fork(self, parent: Request, child: Request) -> None:
        theirs = self._live[parent]
        self._live[child] = _Live(self._copy_of(theirs.block), of_reply=theirs.of_reply.copy())

    def _copy_of(self, block: int) -> int:
        self._storage.copy(self._number, STATE, block, copy := self._budget.allocate(self._number, STATE))
        return copy

    def store(self, entries: Sequence[Entry]) -> None:
        self.checkpoints.store(entries)

    def release(self, request: Request) -> None:
        self.shrink(request)
        self._drop_planned(live := self._live.pop(request))
        for entry in live.own:
            self.checkpoints.touch(entry)
        if live.block:
            self._budget.free(self._number, STATE, live.block)

    def hold(self, entries: Iterable[Entry]) -> None:
        self.checkpoints.hold(entries)

    def let_go(self, entries: Iterable[Entry]) -> None:
        self.checkpoints.let_go(entries)

    def evict(self, entry: Entry) -> None:
        self.checkpoints.evict(entry)

    def kept_by(self, entry: Entry) -> tuple[bool, int]:
        return STATE, own.blocks[0] if (own := self.checkpoints.of.get(entry)) else NULL_BLOCK

    def footprint(self, request: Request, length: int) -> int:
        return self._state_bytes

    def reset(self, entries: Iterable[Entry]) -> None:
        self._live = {}
        self.checkpoints.reset()


def _tree(parents: list[int], rows: range, root_block: int) -> Iterator[Visit]:
    """A branch is walked from the root again, which needs no room for states and costs less than a row."""
    for row in rows:
        path = [row]
        while parents[row] != row - 1 and parents[path[-1]] in rows:
            path.append(parents[path[-1]])
        yield Visit(path.pop(), CARRIED if parents[row] == row - 1 else root_block)
        yield from map(Visit, reversed(path))
