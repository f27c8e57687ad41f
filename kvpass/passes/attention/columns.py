"""Follows a flat value's columns back through the ops that only select columns."""

from typing import NamedTuple

import numpy as np
from torch.fx import Node

from kvpass.kernels import ops
from kvpass.passes.graph import calls, op_of
from kvpass.passes.layouts import insert_columns, width


class Origins(NamedTuple):
    sources: list[Node]
    columns: np.ndarray  # of the sources side by side

    def trimmed(self) -> "Origins":
        """With each source once, and none that it does not read."""
        owners = np.repeat(np.arange(len(self.sources)), list(map(width, self.sources)))
        used = list(dict.fromkeys(self.sources[owner] for owner in np.unique(owners[self.columns])))
        starts = dict(zip(used, np.cumsum([0, *map(width, used)]), strict=False))
        numbers = np.hstack([starts.get(source, 0) + np.arange(width(source)) for source in self.sources])
        return Origins(used, numbers[self.columns])

    def insert(self, before: Node) -> Node:
        return insert_columns(before, *self.trimmed())


def selection(node: Node) -> Origins:
    """Of a `Narrow` or a `Gather`."""
    op: ops.Narrow | ops.Gather = op_of(node)
    if isinstance(op, ops.Narrow):
        return Origins([op.x], np.arange(op.start, op.start + op.width))
    return Origins(op.sources, np.array(op.columns))


def origins_of(node: Node) -> Origins:
    if not calls(node, ops.Narrow, ops.Gather):
        return Origins([node], np.arange(width(node)))
    sources, columns = selection(node)
    found: list[Node] = []
    numbers = []
    for part in map(origins_of, sources):
        numbers.append(sum(map(width, found)) + part.columns)
        found += part.sources
    return Origins(found, np.hstack(numbers)[columns]).trimmed()
