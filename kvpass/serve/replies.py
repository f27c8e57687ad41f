"""Deltas of choices in OpenAI's forms: whole or as a stream of chunks, for a chat or a completion."""

import asyncio
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

from kvpass.serve.bodies import Body
from kvpass.serve.choice import Choice
from kvpass.serve.logprobs import TokenLogprob
from kvpass.serve.output import Delta

Json = dict[str, Any]
# In ASCII, as some clients end a line at U+2028 and its like.
_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"))
_FEW_LOGPROBS = 16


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

    async def whole(self, deltas: AsyncIterator[Delta]) -> str:
        """As JSON. Choices that do not stream yield one delta each."""
        ended = {delta.index: await self._encoded(delta, self._content) async for delta in deltas}
        head = self._head | {"object": self.OBJECT, "usage": self._usage()}
        return _with_choices(head, [ended[index] for index in sorted(ended)])

    async def chunks(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[str]:
        """Each as JSON."""
        has_usage = self._body.stream_options.include_usage
        head = self._head | {"object": self.CHUNK_OBJECT} | ({"usage": None} if has_usage else {})
        for choice in self._openings():
            yield _with_choices(head, [_ENCODER.encode(choice)])
        async for delta in deltas:
            yield _with_choices(head, [await self._encoded(delta, self._chunk_content)])
        if has_usage:
            yield _with_choices(head | {"usage": self._usage()}, [])

    async def _encoded(self, delta: Delta, content: Callable[[Delta], Json]) -> str:
        if len(delta.logprobs) <= _FEW_LOGPROBS:
            return _ENCODER.encode(self._choice(delta, content(delta)))
        # Unlike `encode`, `iterencode` lets go of the GIL.
        return await asyncio.to_thread(
            lambda: "".join(_ENCODER.iterencode(self._choice(delta, content(delta))))
        )

    def _choice(self, delta: Delta, content: Json) -> Json:
        logprobs = self._logprobs(delta.logprobs) if self._has_logprobs else None
        return {"index": delta.index, **content, "logprobs": logprobs, "finish_reason": delta.finish_reason}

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

    def _chunk_content(self, delta: Delta) -> Json:
        return self._content(delta)

    @abstractmethod
    def _content(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, logprobs: list[TokenLogprob]) -> Json: ...


class CompletionReply(Reply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"

    def _content(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def _logprobs(self, logprobs: list[TokenLogprob]) -> Json:
        return {
            "tokens": [self._text_of(own.token) for own in logprobs],
            "token_logprobs": [own.logprob for own in logprobs],
            "top_logprobs": list(map(self._top, logprobs)),
            "text_offset": [own.offset for own in logprobs],
        }

    def _top(self, own: TokenLogprob) -> Json | None:
        """The token itself is always among them."""
        if own.logprob is None:
            return None
        return {self._text_of(token): p for token, p in (own.top_logprobs | {own.token: own.logprob}).items()}


class ChatReply(Reply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _content(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text, "refusal": None}
        if delta.calls:
            message |= {"content": delta.text if delta.text.strip() else None, "tool_calls": _calls(delta)}
        return {"message": message}

    def _openings(self) -> Iterator[Json]:
        for index in range(len(self._choices)):
            yield {
                "index": index,
                "delta": {"role": "assistant", "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }

    def _chunk_content(self, delta: Delta) -> Json:
        calls = [{"index": index, **call} for index, call in enumerate(_calls(delta))]
        return {
            "delta": {
                name: value for name, value in (("content", delta.text), ("tool_calls", calls)) if value
            }
        }

    def _logprobs(self, logprobs: list[TokenLogprob]) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            return {"token": self._text_of(token), "logprob": logprob, "bytes": list(self._bytes_of(token))}

        content = [
            entry(own.token, own.logprob) | {"top_logprobs": [entry(*r) for r in own.top_logprobs.items()]}
            for own in logprobs
        ]
        return {"content": content, "refusal": None}


def _with_choices(head: Json, choices: list[str]) -> str:
    return f'{_ENCODER.encode(head)[:-1]},"choices":[{",".join(choices)}]}}'


def _calls(delta: Delta) -> list[Json]:
    # Nine letters and digits, as some chat templates accept no other id.
    return [
        {"id": secrets.token_hex(5)[:9], "type": "function", "function": call._asdict()}
        for call in delta.calls
    ]
