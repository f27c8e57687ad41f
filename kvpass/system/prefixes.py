"""Python 3.15 deprecates `os.path.commonprefix`, which did this for any sequence."""

from collections.abc import Sequence


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of the longest prefix that the two share."""
    for index, (ours, theirs) in enumerate(zip(first, second, strict=False)):
        if ours != theirs:
            return index
    return min(len(first), len(second))
