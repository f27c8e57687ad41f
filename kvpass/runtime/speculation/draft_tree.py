"""One request's draft while it grows, likeliest node first."""

import heapq

from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.draft import Draft
from kvpass.runtime.request import Request
from kvpass.runtime.speculation.drafter import Candidate, Path


class DraftTree:
    def __init__(
        self,
        request: Request,
        confidence: float,
        deepest: int,
        vocabulary: int,
        informed_confidence: float = 1.0,
    ) -> None:
        self.request = request
        self.confidence, self.informed_confidence = confidence, informed_confidence
        self.paths: list[Path] = [()]  # of the nodes, in the order that they were added
        self.probabilities = [1.0]  # that the text reaches each
        self.reach = [1.0]  # by depth: the probability that the text reaches some node
        self.candidates: dict[Path, list[Candidate]] = {}  # of the cheap drafters
        self.guesses: dict[Path, dict[int, float]] = {}  # their probabilities
        self.informed: dict[Path, list[Candidate]] = {}  # those and an expensive drafter's, where it has run
        self.deepest, self.vocabulary = deepest, vocabulary
        # From the root's slot to its block's end.
        self._slots = BLOCK_SIZE - (len(request.tokens) - 1) % BLOCK_SIZE
        self._frontier: list[tuple[float, Path]] = []

    @property
    def can_deepen(self) -> bool:
        """Whether the newest node may have children."""
        return len(self.paths[-1]) < self.deepest

    def offer(self, probabilities: dict[int, float]) -> None:
        """Children for the newest node."""
        for token, probability in probabilities.items():
            if 0 <= token < self.vocabulary:  # a head may be wider than the embedding, and a draft model too
                heapq.heappush(
                    self._frontier, (-self.probabilities[-1] * probability, (*self.paths[-1], token))
                )

    def grow(self) -> bool:
        """Adds the likeliest node that fits, if there is one."""
        while self._frontier:
            negative, path = heapq.heappop(self._frontier)
            # Only a chain may go on into the next block.
            if len(self.paths) < self._slots or len(path) == len(self.paths):
                self.paths.append(path)
                self.probabilities.append(-negative)
                self.reach += [0.0] * (len(path) + 1 - len(self.reach))
                self.reach[len(path)] -= negative
                return True
        return False

    def draft(self, nodes: int) -> Draft:
        """The first nodes, depth first. The likeliest path then has its KV in place already."""
        rank = {path: index for index, path in enumerate(self.paths[:nodes])}
        paths = sorted(rank, key=lambda path: [rank[path[: depth + 1]] for depth in range(len(path))])
        node = {path: index for index, path in enumerate(paths)}
        tokens = [self.request.tokens[-1], *(path[-1] for path in paths[1:])]
        return Draft(tokens, [-1, *(node[path[:-1]] for path in paths[1:])])
