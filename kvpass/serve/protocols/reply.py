"""What the replies of all protocols have in common."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvpass.serve.bodies import Body
from kvpass.serve.choice import Choice
from kvpass.serve.logprobs import TokenLogprob
from kvpass.serve.output import Delta
from kvpass.serve.refusal import Refusal

Json = dict[str, Any]
# In ASCII, as some clients end a line at U+2028 and its like.
ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"))


class Answering(NamedTuple):
    """What a reply is to."""

    model: str
    body: Body
    choices: Sequence[Choice]  # they are there by the first delta
    bytes_of: Callable[[int], bytes]

    def text_of(self, token: int) -> str:
        """A token that is no whole character is spelt as OpenAI does."""
        try:
            return self.bytes_of(token).decode()
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token))

    def chat_logprobs(self, logprobs: list[TokenLogprob]) -> list[Json]:
        def entry(token: int, logprob: float | None) -> Json:
            return {"token": self.text_of(token), "logprob": logprob, "bytes": list(self.bytes_of(token))}

        return [
            entry(own.token, own.logprob) | {"top_logprobs": [entry(*r) for r in own.top_logprobs.items()]}
            for own in logprobs
        ]


class Reply(ABC):
    @abstractmethod
    async def whole(self, deltas: AsyncIterator[Delta]) -> str:
        """As JSON. Choices that do not stream yield one delta each."""

    @abstractmethod
    def events(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[str]:
        """Server-sent ones."""

    @abstractmethod
    def failure(self, refusal: Refusal) -> str:
        """The last event of a stream that cannot go on."""


def new_call_id() -> str:
    """Nine letters and digits, as some chat templates accept no other."""
    return secrets.token_hex(5)[:9]


@dataclass
class Block:
    """A thought, a text or a call."""

    kind: str
    name: str = ""  # of a call
    id: str = field(default_factory=new_call_id)
    parts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Or its arguments."""
        return "".join(self.parts)


class BlockReply(Reply):
    """Of one choice, as a list of blocks that each open, grow and close."""

    def __init__(self, answering: Answering) -> None:
        self._answering = answering
        self._blocks: list[Block] = []

    @property
    def _choice(self) -> Choice:
        return self._answering.choices[0]

    async def events(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[str]:
        has_begun = False
        async for delta in deltas:
            # Only now is it known how much of the prompt was cached.
            for event in (*(() if has_begun else self._begun()), *self._take(delta)):
                yield self._event(event)
            has_begun = True

    async def whole(self, deltas: AsyncIterator[Delta]) -> str:
        [delta] = [delta async for delta in deltas]
        for kind, text in delta.joined():
            self._add(kind, text)
        return ENCODER.encode(self._result(delta))

    def _take(self, delta: Delta) -> Iterator[Json]:
        for kind, text in delta.joined():
            if self._is_new(kind) and self._blocks:
                yield from self._closed(self._blocks[-1], None)
            if self._add(kind, text):
                yield from self._opened(self._blocks[-1])
            if kind != "call":
                yield self._grown(self._blocks[-1], text, delta)
        if delta.finish_reason:
            yield from self._closed(self._blocks[-1], delta) if self._blocks else ()
            yield from self._ended(delta)

    def _is_new(self, kind: str) -> bool:
        return kind == "call" or (
            kind != "arguments" and [kind] != [block.kind for block in self._blocks[-1:]]
        )

    def _add(self, kind: str, text: str) -> bool:
        if is_new := self._is_new(kind):
            self._blocks.append(Block(kind, text if kind == "call" else ""))
        self._blocks[-1].parts += [text] * (kind != "call")
        return is_new

    def _event(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {ENCODER.encode(event)}\n\n"

    @abstractmethod
    def _result(self, last: Delta) -> Json: ...

    @abstractmethod
    def _begun(self) -> Iterator[Json]: ...

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str, delta: Delta) -> Json: ...

    @abstractmethod
    def _closed(self, block: Block, last: Delta | None) -> Iterator[Json]: ...

    @abstractmethod
    def _ended(self, last: Delta) -> Iterator[Json]: ...
