"""A choice's deltas as one of OpenAI's responses, whole or as events."""

import itertools
import time
from collections.abc import Iterator

from kvpass.serve.logprobs import TokenLogprob
from kvpass.serve.output import Delta
from kvpass.serve.protocols.reply import ENCODER, Answering, Block, BlockReply, Json
from kvpass.serve.protocols.response_store import ResponseStore, Stored
from kvpass.serve.protocols.responses_bodies import ResponsesBody, as_messages
from kvpass.serve.refusal import Refusal

_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"}
_ECHOED |= {"reasoning", "store", "temperature", "text", "tool_choice", "tools", "top_p", "truncation"}
_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseReply(BlockReply):
    def __init__(
        self, answering: Answering, body: ResponsesBody, asked: Stored, store: ResponseStore
    ) -> None:
        super().__init__(answering)
        self._asked, self._store = asked, store if body.store else None
        self._head: Json = body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True) | {
            "id": store.new_id(),
            "object": "response",
            "created_at": int(time.time()),
            "model": answering.model,
        }
        self._numbers = itertools.count()
        self._logprobs: list[TokenLogprob] = []

    def failure(self, refusal: Refusal) -> str:
        error = {
            "code": "server_error" if refusal.status == 500 else "invalid_prompt",
            "message": str(refusal),
        }
        return self._event(
            {"type": "response.failed", "response": self._response("failed") | {"error": error}}
        )

    def _event(self, event: Json) -> str:
        return super()._event(event | {"sequence_number": next(self._numbers)})

    def _response(self, status: str) -> Json:
        return self._head | {
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def _result(self, last: Delta) -> Json:
        self._logprobs = self._logprobs or last.logprobs
        choice, status = self._choice, _status(last)
        output = [
            self._item(block, status if block is self._blocks[-1] else "completed") for block in self._blocks
        ]
        response = self._response(status) | {
            "output": output,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": len(choice.prompt),
                "input_tokens_details": {"cached_tokens": choice.reused_tokens, "cache_write_tokens": 0},
                "output_tokens": choice.new_tokens,
                "output_tokens_details": {"reasoning_tokens": choice.thought_tokens},
                "total_tokens": len(choice.prompt) + choice.new_tokens,
            },
        }
        if self._store:
            own = as_messages(ResponsesBody.model_validate({"input": output}).input) or [
                {"role": "assistant", "content": ""}
            ]
            size = self._asked.size + len(ENCODER.encode(own))
            self._store.put(
                self._head["id"], Stored([*self._asked.history, *own], size, ENCODER.encode(response))
            )
        return response

    def _item(self, block: Block, status: str) -> Json:
        head = {"id": _id_of(block), "status": status}
        if block.kind == "call":
            return head | {
                "type": "function_call",
                "call_id": block.id,
                "name": block.name,
                "arguments": block.text,
            }
        content = [] if status == "in_progress" else [self._part(block)]
        if block.kind == "thought":
            return head | {"type": "reasoning", "summary": [], "content": content}
        return head | {"type": "message", "role": "assistant", "content": content}

    def _part(self, block: Block) -> Json:
        if block.kind == "thought":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._answering.chat_logprobs(self._logprobs if block.parts else [])
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _take(self, delta: Delta) -> Iterator[Json]:
        self._logprobs += delta.logprobs
        return super()._take(delta)

    def _begun(self) -> Iterator[Json]:
        for event in ("created", "in_progress"):
            yield {"type": f"response.{event}", "response": self._response("in_progress")}

    def _opened(self, block: Block) -> Iterator[Json]:
        empty = Block(block.kind, block.name, block.id)
        yield self._about("output_item.added", item=self._item(empty, "in_progress"))
        if block.kind != "call":
            yield self._within(block, "content_part.added", part=self._part(empty))

    def _grown(self, block: Block, text: str, delta: Delta) -> Json:
        more = {"logprobs": self._answering.chat_logprobs(delta.logprobs)} if block.kind == "text" else {}
        return self._within(block, f"{_EVENTS[block.kind]}.delta", delta=text, **more)

    def _closed(self, block: Block, last: Delta | None) -> Iterator[Json]:
        done = f"{_EVENTS[block.kind]}.done"
        if block.kind == "call":
            yield self._within(block, done, name=block.name, arguments=block.text)
        else:
            part = self._part(block)
            yield self._within(
                block, done, **{name: part[name] for name in part.keys() & {"text", "logprobs"}}
            )
            yield self._within(block, "content_part.done", part=part)
        yield self._about("output_item.done", item=self._item(block, _status(last)))

    def _ended(self, last: Delta) -> Iterator[Json]:
        yield {"type": f"response.{_status(last)}", "response": self._result(last)}

    def _about(self, event: str, **fields: object) -> Json:
        return {"type": f"response.{event}", "output_index": len(self._blocks) - 1, **fields}

    def _within(self, block: Block, event: str, **fields: object) -> Json:
        place = {} if block.kind == "call" else {"content_index": 0}
        return self._about(event, item_id=_id_of(block), **place, **fields)


def _id_of(block: Block) -> str:
    return f"{_PREFIXES[block.kind]}_{block.id}"


def _status(last: Delta | None) -> str:
    return "incomplete" if last and last.finish_reason == "length" else "completed"
