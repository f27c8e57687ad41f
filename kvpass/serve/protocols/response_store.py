"""The latest responses, in memory, for `previous_response_id`. An id is all it takes to read one."""

import secrets
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from kvpass.serve.protocols.reply import Json
from kvpass.serve.refusal import Refusal

MAX_RESPONSES, MAX_BYTES = 1024, 128 << 20


class Stored(NamedTuple):
    history: Sequence[Json]  # a chat's messages, up to and with the response's own
    size: int  # of those, in bytes. What responses share counts for each.
    response: str = ""  # as JSON


class ResponseStore:
    """Any thread may use it. The one used longest ago leaves first."""

    def __init__(self) -> None:
        self._stored: OrderedDict[str, Stored] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    @staticmethod
    def new_id() -> str:
        return f"resp_{secrets.token_hex(24)}"

    def get(self, id_: str, param: str | None = None) -> Stored:
        with self._lock:
            if id_ in self._stored:
                self._stored.move_to_end(id_)
                return self._stored[id_]
        message = f"The response {id_[:80]!r} is not stored here, or no longer. Send the whole input."
        raise Refusal(message, param, param and "previous_response_not_found", 400 if param else 404)

    def put(self, id_: str, stored: Stored) -> None:
        with self._lock:
            if _size(stored) <= MAX_BYTES:
                self._stored[id_], self._bytes = stored, self._bytes + _size(stored)
            while self._bytes > MAX_BYTES or len(self._stored) > MAX_RESPONSES:
                self._bytes -= _size(self._stored.popitem(last=False)[1])

    def delete(self, id_: str) -> None:
        self.get(id_)
        with self._lock:
            self._bytes -= _size(self._stored.pop(id_, Stored((), 0)))


def _size(stored: Stored) -> int:
    return stored.size + len(stored.response)
