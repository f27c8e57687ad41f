"""Keeps evicted blocks in memory, compact, and restores them from there or from the disk."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator

from kvpass.runtime.cache.compact.codec import Codec
from kvpass.runtime.cache.index import BlockKey, Entry
from kvpass.runtime.cache.prefix import Prefix
from kvpass.runtime.cache.tiers.disk import DiskTier
from kvpass.runtime.cache.tiers.tier import Hit, Tier

# Compact blocks may fill this much of the limit. In the rest, the blocks used last keep their own bits.
_SHARE_OF_LIMIT = 0.75


class CompactTier(Tier):
    """The block that came, or came again, longest ago leaves first. A text arrives from its end."""

    def __init__(self, codec: Codec, disk: DiskTier | None) -> None:
        self.codec, self._disk = codec, disk
        self.reset()

    def reset(self) -> None:
        self._payloads: OrderedDict[Prefix, bytes] = OrderedDict()
        self.charged_bytes = 0

    def offer(self, entry: Entry) -> None:
        # A restored block keeps its payload, so that it is not rounded a second time.
        if entry.prefix in self._payloads:
            self._payloads.move_to_end(entry.prefix)
        elif entry.place and (payload := self.codec.encode(entry)):
            self._payloads[entry.prefix] = payload
            self.charged_bytes += len(payload)

    def shrink(self, limit_bytes: int, must: bool) -> bool:
        if shrinks := self.charged_bytes > (0 if must else _SHARE_OF_LIMIT * limit_bytes):
            self.charged_bytes -= len(self._payloads.popitem(last=False)[1])
        return shrinks

    def fetch_run(self, keys: Iterable[BlockKey]) -> Iterator[Hit]:
        # All are fetched first, as making room for one may drop the next.
        payloads, on_disk, place = [], [], None
        for key in keys:
            in_memory = self._payloads.get(key.parent.then(key.tokens))
            if not (payload := in_memory or (self._disk and self._disk.read_compact(key))):
                break
            payloads.append(payload)
            on_disk.append(in_memory is None)
            place = place or key.place
        for packed, is_from_disk in zip(self.codec.decode(payloads, place) if place else (), on_disk):  # noqa: B905
            yield Hit(packed, is_from_disk, is_lossy=True)

    def has(self, key: BlockKey) -> bool:
        return key.parent.then(key.tokens) in self._payloads

    def stats(self) -> dict[str, int]:
        return {"compact_blocks": len(self._payloads), "compact_bytes": self.charged_bytes}
