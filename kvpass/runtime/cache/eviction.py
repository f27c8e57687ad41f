"""The order in which idle blocks leave: by recency and frequency, in constant time."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)
# A block used n times outlasts n² fillings of the cache with blocks used once, up to this n.
MAX_USES = 4


class EvictionOrder(Generic[Item]):
    """Least frequently used first, with ageing: the clock moves on to the rank of each item evicted.

    Items of one rank leave in the order that they came. So an item never leaves before one that was
    added earlier with no more uses, which is how a chain, added from its leaf up, leaves from its leaf.
    """

    def __init__(self) -> None:
        self._clock = 0
        self._ranks: dict[Item, int] = {}
        self._queues: dict[int, OrderedDict[Item, None]] = {}

    def __len__(self) -> int:
        return len(self._ranks)

    def add(self, item: Item, uses: int) -> None:
        rank = self._ranks[item] = self._clock + min(uses, MAX_USES) ** 2
        self._queues.setdefault(rank, OrderedDict())[item] = None

    def remove(self, item: Item) -> None:
        rank = self._ranks.pop(item)
        del self._queues[rank][item]
        if not self._queues[rank]:
            del self._queues[rank]

    def next_to_leave(self) -> Item:
        """Moves the clock on. The caller must remove the item."""
        self._clock = min(self._queues)
        return next(iter(self._queues[self._clock]))
