"""Results as Markdown tables."""

from collections.abc import Sequence
from statistics import median


def print_header(*names: object) -> None:
    print()
    print_row(*names)
    print("|---" * len(names) + "|")


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def median_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Round by round, so that the machine's drift cancels."""
    return median(a / b for a, b in zip(ours, theirs, strict=True))


def median_and_range(values: Sequence[float], digits: int = 1) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
