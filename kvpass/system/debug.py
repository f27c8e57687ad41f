"""The debug switch: KVPASS_DEBUG names any of graphs, ops and fallbacks, or is 1 for all."""

import os
import sys
from collections import Counter
from typing import Literal


def enabled(topic: Literal["graphs", "ops", "fallbacks"]) -> bool:
    return not {topic, "1"}.isdisjoint(os.environ.get("KVPASS_DEBUG", "").split(","))


def show(title: str, body: str) -> None:
    print(f"==== kvpass: {title} ====\n{body}", file=sys.stderr)


class OpTimes:
    """Seconds spent in each op, summed over layers and steps."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}
        self._calls: Counter[str] = Counter()

    def add(self, op: str, seconds: float) -> None:
        self._seconds[op] = self._seconds.get(op, 0.0) + seconds
        self._calls[op] += 1

    def __str__(self) -> str:
        total = sum(self._seconds.values())
        lines = [f"{'op':<52}{'calls':>8}{'ms':>10}{'us/call':>10}{'share':>7}"]
        for op, seconds in sorted(self._seconds.items(), key=lambda item: -item[1]):
            calls = self._calls[op]
            times = f"{seconds * 1e3:>10.2f}{seconds * 1e6 / calls:>10.1f}"
            lines.append(f"{op:<52}{calls:>8}{times}{seconds / total:>7.1%}")
        return "\n".join(lines)
