"""Finishes a batch with each row at its own pace, and with the same tokens.

A row then keeps its right guesses. If they do not all fit in `cache_memory`, rows join as others leave.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kvpass.hf.choosing import Chooser, PaddedIds
from kvpass.kernels.sampling import skip

if TYPE_CHECKING:
    from kvpass.hf.decoding import Decoding

# So many rows are in the engine beyond those that have KV.
_QUEUED = 16


class Turns:
    def __init__(self, decoding: "Decoding") -> None:
        self._decoding, self._engine, self._requests = decoding, decoding.engine, decoding.requests
        self._ids, self._first_step = decoding.ids.tensor, decoding.progress.rounds
        self._new: list[list[int]] = [[] for _ in self._requests]  # each row's tokens from here on
        self._lengths = [len(request.tokens) for request in self._requests]
        self._longest = 1
        self._draws = (
            _Draws(decoding.chooser, len(self._requests), decoding.device) if decoding.samples else None
        )

    def run(self) -> Tensor:
        requests, rows = self._requests, range(len(self._requests))
        active = [row for row in rows if self._goes_on(row) and requests[row].is_ready]
        waiting = deque(row for row in rows if self._goes_on(row) and not requests[row].is_ready)
        self._engine.remove([requests[row] for row in waiting])
        while active or waiting:
            by_step = defaultdict(list)
            for row in active:
                if requests[row].is_ready:
                    by_step[len(self._new[row])].append(row)
            for step, ready in by_step.items():
                self._take_a_token(step, sorted(ready))
            if ended := {row for row in active if requests[row].is_ready and not self._goes_on(row)}:
                self._engine.remove([requests[row] for row in sorted(ended)])
                active = [row for row in active if row not in ended]
            joining = [row for ready in by_step.values() for row in ready if row not in ended]
            if not (active or waiting):  # those that stopped before the longest did have more pads to compute
                waiting.extend(filter(self._goes_on, rows))
            for _ in range(min(len(waiting), _QUEUED - sum(not requests[row].computed for row in active))):
                active.append(waiting.popleft())
                joining.append(active[-1])
            for row in joining:
                requests[row].tokens += self._new[row][len(requests[row].tokens) - self._lengths[row] :]
                self._engine.add([requests[row]])
            if active and not any(requests[row].is_ready for row in active):
                self._decoding.progress.steps += self._engine.step([requests[row] for row in active])
        self._decoding.progress.rounds += self._longest - 1
        padded = [new + [self._decoding.pad or 0] * (self._longest - len(new)) for new in self._new]
        return torch.cat([self._ids, torch.tensor(padded, device=self._ids.device)], dim=1)

    def _goes_on(self, row: int) -> bool:
        is_behind = self._decoding.keeps_stopped_rows and len(self._new[row]) < self._longest
        return is_behind or not self._decoding.stopped[row]

    def _take_a_token(self, step: int, rows: list[int]) -> None:
        decoding, requests = self._decoding, [self._requests[row] for row in rows]
        if error := next((request.error for request in requests if request.error), None):
            raise error
        new = torch.tensor([self._new[row] for row in rows], dtype=torch.long, device=self._ids.device)
        ids = PaddedIds(torch.cat([self._ids[rows], new], dim=1))
        logits = torch.cat([request.logits for request in requests]).to(decoding.device)  # type: ignore[misc]
        decoding.overflow.narrow_to(rows)
        scores = decoding.chooser.scores(ids, logits)
        for returned, values in ((decoding.scores, scores), (decoding.logits, logits)):
            if returned is not None:
                if len(returned) == self._first_step + step:
                    returned.append(values.new_empty(len(self._requests), values.shape[1]))
                returned[self._first_step + step][rows] = values
        tokens = self._draws.choose(step, rows, scores) if self._draws else decoding.chooser.choose(scores)
        tokens = decoding.ranks.leaders("choosing tokens", tokens)
        is_padded = [decoding.pad is not None and decoding.stopped[row] for row in rows]
        tokens = [
            decoding.pad or 0 if padded else token for token, padded in zip(tokens, is_padded, strict=True)
        ]
        decoding.progress.add_tokens(len(rows) - sum(is_padded))
        ids.append(tokens)
        for row, token, stops in zip(rows, tokens, decoding.stopper.stops(ids, tokens, None), strict=True):
            self._new[row].append(token)
            decoding.stopped[row] |= bool(stops)
        self._longest = max(self._longest, step + 1)


class _Draws:
    """Gives a row, whenever it comes to a step, the random numbers that it has if all rows draw at once."""

    def __init__(self, chooser: Chooser, rows: int, device: torch.device) -> None:
        self._chooser, self._rows, self._own = chooser, rows, torch.Generator(device)
        is_cpu = device.type == "cpu"
        self._default = torch.default_generator if is_cpu else torch.cuda.default_generators[device.index]
        self._starts: list[Tensor] = []  # the generator's state before each step
        self._latest: dict[int, tuple[int, Tensor]] = {}  # by step: a row, and the state before it

    def choose(self, step: int, rows: Sequence[int], scores: Tensor) -> list[int]:
        vocabulary, can_skip = scores.shape[1], skip(0, scores.shape[1], self._own)
        if is_new := step == len(self._starts):
            self._starts.append(self._default.get_state())
            skip(self._rows, vocabulary, self._default)
        if not can_skip:
            whole = scores.new_zeros(self._rows, vocabulary)
            whole[rows] = scores
            drawn = self._chooser.choose(
                whole, self._default if is_new else self._own.set_state(self._starts[step])
            )
            return [drawn[row] for row in rows]
        at, state = self._latest.get(step, (0, self._starts[step]))
        at, state = (at, state) if at <= rows[0] else (0, self._starts[step])
        tokens: list[int] = []
        self._own.set_state(state)
        for offset, run in groupby(range(len(rows)), lambda index: rows[index] - index):
            first, count = len(tokens), len(list(run))
            skip(first + offset - at, vocabulary, self._own)
            tokens += self._chooser.choose(scores[first : first + count], self._own)
            at = first + offset + count
        self._latest[step] = at, self._own.get_state()
        return tokens
