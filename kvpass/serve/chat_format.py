"""From OpenAI's messages and tools to what a chat template takes."""

import hashlib
import inspect
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from transformers import PreTrainedTokenizerBase

from kvpass.errors import KVPassError
from kvpass.serve.bodies import ChatBody, Message, Tool
from kvpass.serve.context import Context
from kvpass.serve.parsing import JsonReader
from kvpass.serve.refusal import Refusal
from kvpass.serve.reshaping import for_dialect, for_strict_template
from kvpass.text.control_tokens import Chat, ControlTokens
from kvpass.text.images import ProcessedImages
from kvpass.text.prompts import render
from kvpass.text.syntax.history import Messages, with_thoughts
from kvpass.text.syntax.learning import Dialect
from kvpass.text.syntax.probes import SWITCHES

RENDERING_SECONDS = 30


class ChatFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, dialect: Dialect, context: Context) -> None:
        self._tokenizer, self._context, self._dialect = tokenizer, context, dialect
        markers = dialect.syntax.markers
        results = "" if dialect.writes_results else "<tool_response></tool_response>"
        self._controls = ControlTokens(tokenizer, markers.spelt("".join(markers.by_id.values())) + results)

    def encode(
        self, body: ChatBody, tools: Sequence[Tool], images: ProcessedImages | None = None
    ) -> list[int]:
        variables, messages = body.chat_template_kwargs, body.messages
        if taken := variables.keys() & {
            "messages",
            "self",
            *self._tokenizer.special_tokens_map,
            *inspect.signature(self._tokenizer.apply_chat_template).parameters,
        }:
            raise Refusal(
                f"chat_template_kwargs may not set {min(taken)}. Leave it out.", "chat_template_kwargs"
            )
        if body.continue_final_message and (messages[-1].role != "assistant" or messages[-1].tool_calls):
            raise Refusal("Only a text of the assistant's can be continued. End with one.", "messages")
        texts = [text for message in messages for text in (message.content, message.reasoning_content)]
        texts += (tool.function.description for tool in tools)
        self._context.check_characters(sum(map(len, filter(None, texts))), "messages")
        described = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in tools]
        asked: dict[str, Any] = {} if body.thinks is None else dict.fromkeys(SWITCHES, body.thinks)
        if body.reasoning_effort not in (None, "none"):
            asked["reasoning_effort"] = body.reasoning_effort
        ending = "continue_final_message" if body.continue_final_message else "add_generation_prompt"
        return self._controls.encode(
            self._render,
            (self._for_template(messages), described or None),
            asked | variables | {ending: True},
            lambda text: self._context.check_text(text, "messages"),
            images,
        )

    def _for_template(self, messages: Sequence[Message]) -> Messages:
        writer, reader, chat = self._dialect.writer, JsonReader(self._context.tokens), []
        names: dict[str, str] = {}  # by each call's id
        for message in messages:
            fields: dict[str, Any] = message.model_dump(exclude_defaults=True) | {
                "content": message.content or ""
            }
            fields["role"] = "system" if message.role == "developer" else message.role
            if message.tool_calls:
                fields["tool_calls"] = [call.model_dump() for call in message.tool_calls]
                names |= {call.id: call.function.name for call in message.tool_calls}
            if message.tool_calls and writer:
                fields["content"] = message.content or writer.content
                for call in fields["tool_calls"]:
                    call["id"], text = self._id(call["id"]), call["function"]["arguments"] or "{}"
                    call["function"]["arguments"] = text if writer.as_text else _parsed(text, reader)
            if message.role == "tool" and message.tool_call_id in names:
                fields = {"name": names[message.tool_call_id]} | fields
            if message.tool_call_id is not None:
                fields["tool_call_id"] = self._id(message.tool_call_id)
            chat.append(fields)
        return chat

    def _id(self, given: str) -> str:
        """Some templates take only nine letters and digits."""
        is_taken = self._dialect.takes_any_id or re.fullmatch("[A-Za-z0-9]{9}", given)
        return given if is_taken else hashlib.sha256(given.encode()).hexdigest()[:9]

    def _render(self, chat: Chat, variables: dict[str, Any]) -> str:
        """The tags that it writes for a template are the model's own tokens, if it has such."""
        dialect = self._dialect

        def rendered(messages: Messages, tools: Messages | None, variables: dict[str, Any]) -> str:
            return render(self._tokenizer, (with_thoughts(dialect.syntax, messages), tools), variables)

        with _deadline():
            fitted = for_dialect(dialect, *chat)
            try:
                text = rendered(*fitted, variables)
            except Refusal:
                raise
            except KVPassError:
                # Some templates know only a few efforts.
                fewer = {name: value for name, value in variables.items() if name != "reasoning_effort"}
                messages, tools = for_strict_template(*fitted)
                text = rendered(messages, tools or dialect.no_tools, fewer)
        if variables.get(SWITCHES[0]) is False and variables.get("add_generation_prompt"):
            return dialect.without_thought(text)
        return text


@contextmanager
def _deadline() -> Iterator[None]:
    """Some templates go through all messages for each message. Jinja itself has no way to stop one."""
    end, profiler = time.monotonic() + RENDERING_SECONDS, sys.getprofile()

    def on_call(*_: object) -> None:
        if time.monotonic() > end:
            excess = f"longer than the limit of {RENDERING_SECONDS} s"
            raise Refusal(f"The chat template takes {excess}. Send fewer messages.", "messages")

    sys.setprofile(on_call)
    try:
        yield
    finally:
        sys.setprofile(profiler)


def _parsed(arguments: str, reader: JsonReader) -> dict[str, Any]:
    """Those of a call that was cut short, or of another server's bad one, are no object."""
    with suppress(ValueError):
        if isinstance(parsed := reader.read(arguments, "messages"), dict):
            return parsed
    return {"arguments": arguments}
