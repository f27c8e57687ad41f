"""Keeps evicted blocks in memory, compact. The budget says when one has to go."""

from collections import OrderedDict

from kvpass.runtime.cache.compact.codec import Codec
from kvpass.runtime.cache.index import Entry
from kvpass.runtime.cache.prefix import Prefix, Tokens


class CompactTier:
    """The block that came, or came again, longest ago leaves first. A text arrives from its end."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self.clear()

    def __len__(self) -> int:
        return len(self._payloads)

    def clear(self) -> None:
        self._payloads: OrderedDict[Prefix, bytes] = OrderedDict()
        self.used_bytes = 0

    def keep(self, entry: Entry) -> None:
        # A restored block keeps its payload, so that it is not rounded a second time.
        if entry.prefix in self._payloads:
            self._payloads.move_to_end(entry.prefix)
        elif entry.place and (payload := self.codec.encode(entry)):
            self._payloads[entry.prefix] = payload
            self.used_bytes += len(payload)

    def drop_oldest(self) -> None:
        self.used_bytes -= len(self._payloads.popitem(last=False)[1])

    def read_compact(self, parent: Prefix, tokens: Tokens) -> bytes | None:
        return self._payloads.get(parent.then(tokens))
