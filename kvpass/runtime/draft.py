"""Tokens that may come next, as the engine verifies them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

if TYPE_CHECKING:
    from kvpass.runtime.request import Request


@dataclass(frozen=True)
class Draft:
    """A tree. Node 0 is the request's last token, and a node comes after its parent.

    Node i keeps its KV i slots after the root's. Unless the tree is a chain, in which that is each
    node's position, all those slots must lie in the root's block.
    """

    tokens: list[int]
    parents: list[int]  # -1 for the root

    @property
    def depths(self) -> list[int]:
        depths: list[int] = []
        for parent in self.parents:
            depths.append(0 if parent < 0 else depths[parent] + 1)
        return depths

    def cut(self, nodes: int) -> "Draft":
        return self if nodes == len(self.tokens) else Draft(self.tokens[:nodes], self.parents[:nodes])

    def child(self, node: int, token: int) -> int | None:
        nodes = range(node + 1, len(self.tokens))
        return next((i for i in nodes if self.parents[i] == node and self.tokens[i] == token), None)


@dataclass(frozen=True)
class VerifiedDraft:
    """A draft after its step. Its owner chooses tokens as ever, and those in the tree need no step."""

    draft: Draft
    start: int  # the root's position
    logits: Tensor  # [nodes, vocabulary]
    path: list[int] = field(default_factory=lambda: [0])  # the nodes that the text has taken

    def next_node(self, tokens: list[int]) -> int | None:
        """Where the path goes on, if the text has grown by one token and that is in the tree."""
        if len(tokens) != self.start + len(self.path) + 1:
            return None
        return self.draft.child(self.path[-1], tokens[-1])


class Proposer(Protocol):
    """Where speculation meets the scheduler."""

    @property
    def reads_hidden(self) -> bool:
        """Whether the steps have to keep its requests' `hidden`."""

    def propose(self, requests: Sequence["Request"]) -> Sequence[Draft]:
        """A draft for each, or none at all. They have one pending token each, and run in the next step."""

    def observe(self, requests: Sequence["Request"], was_alone: bool) -> None:
        """After that step, which may have had other rows too."""

    def leave_lockstep(self) -> None:
        """From now on no request waits for another's tokens."""

    def finish(self, requests: Sequence["Request"]) -> None:
        """They have been removed from the engine."""
