"""Pieces of choices in OpenAI's forms: whole or as a stream of chunks, for a chat or a completion."""

import asyncio
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

from kvpass.serve.bodies import Body
from kvpass.serve.choice import Choice, Piece
from kvpass.serve.logprobs import Chance

Json = dict[str, Any]
# In ASCII, as some clients end a line at U+2028 and its like.
_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"))
_FEW_CHANCES = 16


class Reply(ABC):
    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(
        self,
        model: str,
        body: Body,
        choices: Sequence[Choice],
        has_logprobs: bool,
        bytes_of: Callable[[int], bytes],
    ) -> None:
        self._head = {
            "id": self.ID_PREFIX + secrets.token_hex(12),
            "created": int(time.time()),
            "model": model,
        }
        self._body, self._choices, self._has_logprobs, self._bytes_of = body, choices, has_logprobs, bytes_of

    async def whole(self, pieces: AsyncIterator[Piece]) -> str:
        """As JSON. Choices that do not stream yield one piece each."""
        ended = {piece.index: await self._spelt(piece, self._content) async for piece in pieces}
        head = self._head | {"object": self.OBJECT, "usage": self._usage()}
        return _with_choices(head, [ended[index] for index in sorted(ended)])

    async def chunks(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[str]:
        """Each as JSON."""
        has_usage = self._body.stream_options.include_usage
        head = self._head | {"object": self.CHUNK_OBJECT} | ({"usage": None} if has_usage else {})
        for choice in self._openings():
            yield _with_choices(head, [_ENCODER.encode(choice)])
        async for piece in pieces:
            yield _with_choices(head, [await self._spelt(piece, self._delta)])
        if has_usage:
            yield _with_choices(head | {"usage": self._usage()}, [])

    async def _spelt(self, piece: Piece, content: Callable[[Piece], Json]) -> str:
        if len(piece.chances) <= _FEW_CHANCES:
            return _ENCODER.encode(self._choice(piece, content(piece)))
        # Unlike `encode`, `iterencode` lets go of the GIL.
        return await asyncio.to_thread(
            lambda: "".join(_ENCODER.iterencode(self._choice(piece, content(piece))))
        )

    def _choice(self, piece: Piece, content: Json) -> Json:
        logprobs = self._logprobs(piece.chances) if self._has_logprobs else None
        return {"index": piece.index, **content, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _usage(self) -> Json:
        firsts = self._choices[:: self._body.n]  # a prompt counts once
        prompt, new = sum(len(c.prompt) for c in firsts), sum(c.new_tokens for c in self._choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(choice.reused_tokens for choice in firsts)},
        }

    def _text_of(self, token: int) -> str:
        """A token that is no whole character is spelt as OpenAI does."""
        try:
            return self._bytes_of(token).decode()
        except UnicodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes_of(token))

    def _openings(self) -> Iterator[Json]:
        return iter(())

    def _delta(self, piece: Piece) -> Json:
        return self._content(piece)

    @abstractmethod
    def _content(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _logprobs(self, chances: list[Chance]) -> Json: ...


class CompletionReply(Reply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"

    def _content(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def _logprobs(self, chances: list[Chance]) -> Json:
        return {
            "tokens": [self._text_of(chance.token) for chance in chances],
            "token_logprobs": [chance.logprob for chance in chances],
            "top_logprobs": list(map(self._top, chances)),
            "text_offset": [chance.offset for chance in chances],
        }

    def _top(self, chance: Chance) -> Json | None:
        """The token itself is always among them."""
        if chance.logprob is None:
            return None
        return {
            self._text_of(token): p for token, p in (chance.rivals | {chance.token: chance.logprob}).items()
        }


class ChatReply(Reply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _content(self, piece: Piece) -> Json:
        message: Json = {"role": "assistant", "content": piece.text, "refusal": None}
        if piece.calls:
            message |= {"content": piece.text if piece.text.strip() else None, "tool_calls": _calls(piece)}
        return {"message": message}

    def _openings(self) -> Iterator[Json]:
        for index in range(len(self._choices)):
            yield {
                "index": index,
                "delta": {"role": "assistant", "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }

    def _delta(self, piece: Piece) -> Json:
        calls = [{"index": index, **call} for index, call in enumerate(_calls(piece))]
        return {
            "delta": {
                name: value for name, value in (("content", piece.text), ("tool_calls", calls)) if value
            }
        }

    def _logprobs(self, chances: list[Chance]) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            return {"token": self._text_of(token), "logprob": logprob, "bytes": list(self._bytes_of(token))}

        content = [
            entry(chance.token, chance.logprob) | {"top_logprobs": [entry(*r) for r in chance.rivals.items()]}
            for chance in chances
        ]
        return {"content": content, "refusal": None}


def _with_choices(head: Json, choices: list[str]) -> str:
    return f'{_ENCODER.encode(head)[:-1]},"choices":[{",".join(choices)}]}}'


def _calls(piece: Piece) -> list[Json]:
    # Nine letters and digits, as some chat templates accept no other id.
    return [
        {"id": secrets.token_hex(5)[:9], "type": "function", "function": call._asdict()}
        for call in piece.calls
    ]
