"""Deltas of choices in OpenAI's forms: whole or as a stream of chunks, for a chat or a completion."""

import asyncio
import secrets
import time
from abc import abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator

from kvpass.serve.logprobs import TokenLogprob
from kvpass.serve.output import Delta
from kvpass.serve.protocols.reply import ENCODER, Answering, Json, Reply, new_call_id
from kvpass.serve.refusal import Refusal

_FEW_LOGPROBS = 16
_DONE = "data: [DONE]\n\n"


class _ChoicesReply(Reply):
    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, answering: Answering) -> None:
        self._answering, self._body, self._choices = answering, answering.body, answering.choices
        self._head = {
            "id": self.ID_PREFIX + secrets.token_hex(12),
            "created": int(time.time()),
            "model": answering.model,
        }
        self._has_logprobs = (
            logprobs := getattr(self._body, "logprobs", None)
        ) is not None and logprobs is not False
        self._calls = Counter[int]()  # that each choice has begun

    async def whole(self, deltas: AsyncIterator[Delta]) -> str:
        ended = {delta.index: await self._encoded(delta, self._content) async for delta in deltas}
        head = self._head | {"object": self.OBJECT, "usage": self._usage()}
        return _with_choices(head, [ended[index] for index in sorted(ended)])

    async def events(self, deltas: AsyncIterator[Delta]) -> AsyncIterator[str]:
        has_usage = self._body.stream_options.include_usage
        head = self._head | {"object": self.CHUNK_OBJECT} | ({"usage": None} if has_usage else {})
        for choice in self._openings():
            yield _event(_with_choices(head, [ENCODER.encode(choice)]))
        async for delta in deltas:
            yield _event(_with_choices(head, [await self._encoded(delta, self._chunk_content)]))
        if has_usage:
            yield _event(_with_choices(head | {"usage": self._usage()}, []))
        yield _DONE

    def failure(self, refusal: Refusal) -> str:
        return _event(ENCODER.encode(refusal.body)) + _DONE

    async def _encoded(self, delta: Delta, content: Callable[[Delta], Json]) -> str:
        if len(delta.logprobs) <= _FEW_LOGPROBS:
            return ENCODER.encode(self._choice(delta, content(delta)))
        # Unlike `encode`, `iterencode` lets go of the GIL.
        return await asyncio.to_thread(
            lambda: "".join(ENCODER.iterencode(self._choice(delta, content(delta))))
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
            "completion_tokens_details": {"reasoning_tokens": sum(c.thought_tokens for c in self._choices)},
        }

    def _openings(self) -> Iterator[Json]:
        return iter(())

    def _chunk_content(self, delta: Delta) -> Json:
        return self._content(delta)

    @abstractmethod
    def _content(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, logprobs: list[TokenLogprob]) -> Json: ...


class CompletionReply(_ChoicesReply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl-", "text_completion", "text_completion"

    def _content(self, delta: Delta) -> Json:
        return {"text": delta.all_of("text")}

    def _logprobs(self, logprobs: list[TokenLogprob]) -> Json:
        return {
            "tokens": [self._answering.text_of(own.token) for own in logprobs],
            "token_logprobs": [own.logprob for own in logprobs],
            "top_logprobs": list(map(self._top, logprobs)),
            "text_offset": [own.offset for own in logprobs],
        }

    def _top(self, own: TokenLogprob) -> Json | None:
        """The token itself is always among them."""
        if own.logprob is None:
            return None
        return {
            self._answering.text_of(token): p
            for token, p in (own.top_logprobs | {own.token: own.logprob}).items()
        }


class ChatReply(_ChoicesReply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def _content(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": (text := delta.all_of("text")), "refusal": None}
        if thought := delta.all_of("thought"):
            message["reasoning_content"] = thought
        if calls := self._calls_in(delta):
            listed = [{name: value for name, value in call.items() if name != "index"} for call in calls]
            message |= {"content": text if text.strip() else None, "tool_calls": listed}
        return {"message": message}

    def _openings(self) -> Iterator[Json]:
        for index in range(self._body.n):
            yield {
                "index": index,
                "delta": {"role": "assistant", "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }

    def _chunk_content(self, delta: Delta) -> Json:
        texts = {"reasoning_content": delta.all_of("thought"), "content": delta.all_of("text")}
        return {
            "delta": {
                name: own for name, own in (texts | {"tool_calls": self._calls_in(delta)}).items() if own
            }
        }

    def _calls_in(self, delta: Delta) -> list[Json]:
        """The first may only go on with an earlier delta's."""
        calls: list[Json] = []
        for kind, text in delta.joined():
            if kind == "call":
                function = {"name": text, "arguments": ""}
                calls.append(
                    {
                        "index": self._calls[delta.index],
                        "id": new_call_id(),
                        "type": "function",
                        "function": function,
                    }
                )
                self._calls[delta.index] += 1
            elif kind == "arguments":
                calls = calls or [{"index": self._calls[delta.index] - 1, "function": {}}]
                calls[-1]["function"]["arguments"] = text
        return calls

    def _logprobs(self, logprobs: list[TokenLogprob]) -> Json:
        return {"content": self._answering.chat_logprobs(logprobs), "refusal": None}


def _with_choices(head: Json, choices: list[str]) -> str:
    return f'{ENCODER.encode(head)[:-1]},"choices":[{",".join(choices)}]}}'


def _event(data: str) -> str:
    return f"data: {data}\n\n"
