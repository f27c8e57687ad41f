"""What a step costs by the size of its trees, from the steps that were run."""

import math

PLAIN_STEPS = 2
# What a node is taken to cost, of a plain step, until more is known. Low, so that it gets tried.
_MIN_SLOPE = 0.03
# If so many nodes have cost less than that, the step waits for something else, and more are likely free too.
_NODES_OF_MIN_SLOPE = 4
# A size's own timings fade by this with each step, so that one that was unlucky is tried again.
_FADING = 0.997
_WEIGHT_OF_GUESS, _MAX_WEIGHT = 0.3, 12.0


class StepCosts:
    """A timing is taken as a base time times a factor for the size.

    The base swings with other load and the context's length, so it follows quickly and the factors slowly.
    """

    def __init__(self, max_nodes: int, rows: int = 1) -> None:
        self._rows = rows
        self.least_planning = math.inf  # in seconds: the part of a step that is spent on its drafts
        self.base_seconds = 0.0  # for a factor of 1
        self.steps = 0
        self._factors = [1.0] * (max_nodes + 1)
        self._weights = [0.0] * (max_nodes + 1)  # how many timings stand behind each factor
        self._largest = 0
        self._known: list[float] | None = None

    def factors(self) -> list[float]:
        """By the nodes in a tree, its root included, up to twice the most that have been timed."""
        if self._known is None:
            self._known = self._worked_out()
        return self._known.copy()

    def _worked_out(self) -> list[float]:
        factors = [0.0, self._factors[1]]
        for nodes in range(2, min(2 * self._largest + 2, len(self._factors))):
            slope = (factors[-1] - factors[1]) / (nodes - 1)
            least = self._rows * _MIN_SLOPE * min(1, _NODES_OF_MIN_SLOPE / nodes)
            guess, weight = factors[-1] + max(least, slope), self._weights[nodes]
            factors.append(
                (weight * self._factors[nodes] + _WEIGHT_OF_GUESS * guess) / (weight + _WEIGHT_OF_GUESS)
            )
        # A node more never costs less.
        for nodes in range(len(factors) - 2, 0, -1):
            factors[nodes] = min(factors[nodes], factors[nodes + 1])
        return factors

    @property
    def plain_seconds(self) -> float:
        """Of a step for which nothing is planned."""
        return max(self.seconds(1) - self.least_planning, self.seconds(1) / 2)

    def seconds(self, nodes: int) -> float:
        """Past the sizes that have a factor, each node costs what those do on average."""
        if nodes == 1:
            return self.base_seconds * self._factors[1]
        factors = self.factors()
        if nodes >= len(factors) > 2:
            return self.base_seconds * (
                factors[1] + (factors[-1] - factors[1]) / (len(factors) - 2) * (nodes - 1)
            )
        return self.base_seconds * factors[min(nodes, len(factors) - 1)]

    def record(self, nodes: int, seconds: float) -> None:
        """The first few steps must be plain ones, which set the base time."""
        self.steps += 1
        self._weights = [weight * _FADING for weight in self._weights]
        weight = self._weights[nodes]
        if self.steps <= PLAIN_STEPS:
            self.base_seconds = min(self.base_seconds or seconds, seconds)
        else:
            factor = self._factors[nodes] if weight > 0.5 else self.seconds(nodes) / self.base_seconds
            # A step that was held up says little.
            limit = 0.25 if weight > 1.5 else 0.7
            error = max(-2 * limit, min(math.log(seconds / (self.base_seconds * factor)), limit))
            self._factors[nodes] = factor * math.exp(error / (weight + 1))
            self.base_seconds *= math.exp(0.3 * error * weight / (weight + 1))
        self._weights[nodes] = min(weight + 1, _MAX_WEIGHT)
        self._largest, self._known = max(self._largest, nodes), None
