"""A choice's deltas as one of Anthropic's messages, whole or as events."""

import secrets
from collections.abc import Iterator

from pydantic_core import from_json

from kvpass.serve.output import Delta
from kvpass.serve.protocols.reply import ENCODER, Answering, Block, BlockReply, Json
from kvpass.serve.refusal import Refusal

# Clients send back only a thought that has one. It is not checked.
_SIGNATURE = "kvpass"
_ERRORS = {401: "authentication", 403: "permission", 404: "not_found", 429: "rate_limit", 500: "api"}
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_of(refusal: Refusal) -> Json:
    kind = (
        "request_too_large"
        if refusal.status == 413
        else f"{_ERRORS.get(refusal.status, 'invalid_request')}_error"
    )
    # It has no field for the parameter. Agents shorten their history when they read "prompt is too long".
    leads = [refusal.param] * (refusal.param is not None and refusal.param not in str(refusal))
    leads = ["prompt is too long"] if refusal.code == "context_length_exceeded" else leads
    return {"type": "error", "error": {"type": kind, "message": ": ".join([*map(str, leads), str(refusal)])}}


class MessageReply(BlockReply):
    def __init__(self, answering: Answering) -> None:
        super().__init__(answering)
        self._id = f"msg_{secrets.token_hex(12)}"

    def failure(self, refusal: Refusal) -> str:
        return self._event(error_of(refusal))

    def _result(self, last: Delta) -> Json:
        return self._message() | {"content": list(map(_content, self._blocks))} | self._stop(last)

    def _message(self) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self._answering.model}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _usage(self) -> Json:
        cached = self._choice.reused_tokens
        return {
            "input_tokens": len(self._choice.prompt) - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": self._choice.new_tokens,
        }

    def _stop(self, last: Delta) -> Json:
        reason = {"stop": "end_turn", "tool_calls": "tool_use"}.get(str(last.finish_reason), "max_tokens")
        if reason == "max_tokens" and self._choice.new_tokens < getattr(
            self._answering.body, "max_tokens", 0
        ):
            reason = "model_context_window_exceeded"
        return {"stop_reason": "stop_sequence" if last.stop else reason, "stop_sequence": last.stop}

    def _begun(self) -> Iterator[Json]:
        message = self._message()
        yield {
            "type": "message_start",
            "message": message | {"usage": message["usage"] | {"output_tokens": 0}},
        }

    def _opened(self, block: Block) -> Iterator[Json]:
        empty = _content(Block(block.kind, block.name, block.id), signature="")
        yield self._about("start", content_block=empty)

    def _grown(self, block: Block, text: str, delta: Delta) -> Json:
        kind, name = _DELTAS[block.kind]
        return self._about("delta", delta={"type": kind, name: text})

    def _closed(self, block: Block, last: Delta | None) -> Iterator[Json]:
        if block.kind == "thought":
            yield self._about("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        yield self._about("stop")

    def _ended(self, last: Delta) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(last), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _about(self, event: str, **fields: Json) -> Json:
        return {"type": f"content_block_{event}", "index": len(self._blocks) - 1, **fields}


def _content(block: Block, signature: str = _SIGNATURE) -> Json:
    if block.kind == "thought":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    try:
        # It may have been cut short, or have a number that no float holds.
        ENCODER.encode(given := from_json(block.text, allow_partial=True, cache_strings=False))
    except ValueError:
        given = {}
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": given}
