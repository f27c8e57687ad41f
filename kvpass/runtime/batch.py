"""What the scheduler has chosen for one step, and the flat list of tokens that it makes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from kvpass.kernels.step import Step
from kvpass.runtime.cache.groups.group import StateGroup
from kvpass.runtime.draft import Draft, Proposer
from kvpass.runtime.overlay import NO_OVERLAY
from kvpass.runtime.prefill import Rows
from kvpass.runtime.request import Request


@dataclass(slots=True)
class Batch:
    ends: dict[Request, int]  # how many of each request's tokens are computed afterwards
    prefills: dict[Request, Rows] = field(default_factory=dict)  # their rows follow all others
    drafts: dict[Request, Draft] = field(default_factory=dict)
    proposers: dict[Proposer, list[Request]] = field(default_factory=dict)  # that were asked
    hidden: list[Tensor] = field(default_factory=list)  # as in its step

    def step(self, groups: Sequence[StateGroup]) -> Step:
        """Logits are wanted from `logits_from` on, after a request's last token, and after draft tokens."""
        step = Step([], [], [], [], [])
        for request, end in self.ends.items():
            start, first = request.computed, len(step.token_ids)
            positions = list(range(start, end))
            step.token_ids += request.tokens[start:end]
            step.parents += [-1] * (end - start)
            if draft := self.drafts.get(request):
                step.token_ids += draft.tokens[1:]
                step.parents += [first + parent for parent in draft.parents[1:]]
                positions += [start + depth for depth in draft.depths[1:]]
            step.positions += positions
            step.table_rows += request.table_rows(positions)
            if request.overlay is not NO_OVERLAY:
                request.overlay.add_to(step, first, start)
            if request.on_logits or (request.proposer and request.proposer.reads_hidden):
                step.hidden = self.hidden
            step.lengths.append(len(positions))
            step.wanted += range(first + first_wanted(request, end) - start, first + len(positions))
        requests = list(self.ends)
        for request, rows in self.prefills.items():
            if rows.positions:
                requests.append(request)
                _add_rows(step, request, rows)
        if step.horizons:
            step.horizons += step.positions[len(step.horizons) :]
        for group in groups:
            end = 0
            for request, length in zip(requests, step.lengths, strict=True):
                group.add_to(step, request, range(end, end := end + length))
        return step


def _add_rows(step: Step, request: Request, rows: Rows) -> None:
    first, count = len(step.token_ids), len(rows.positions)
    step.token_ids += rows.token_ids
    step.parents += [-1] * count
    step.positions += rows.positions
    step.table_rows += request.table_rows(rows.positions)
    step.lengths.append(count)
    if watch := rows.watch:
        step.watches.append(watch._replace(rows=range(first + watch.rows.start, first + watch.rows.stop)))


def first_wanted(request: Request, end: int) -> int:
    """The first position whose logits a step up to `end` gives. If it gives none, `end`."""
    return min(max(request.logits_from, request.computed), len(request.tokens) - 1, end)
