"""From OpenAI's messages and tools to what a chat template takes."""

import hashlib
import inspect
import itertools
import json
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
from kvpass.text.control_tokens import Chat, ControlTokens
from kvpass.text.images import ProcessedImages
from kvpass.text.prompts import render
from kvpass.text.syntax.forms import Call, as_prompted
from kvpass.text.syntax.history import Messages, with_thoughts
from kvpass.text.syntax.learning import Dialect
from kvpass.text.syntax.probes import SWITCHES

RENDERING_SECONDS = 30
_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, reply with nothing but:
{example}
{results}If no function is needed, answer as usual."""


class ChatFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, dialect: Dialect, context: Context) -> None:
        self._tokenizer, self._context, self._controls = tokenizer, context, ControlTokens(tokenizer)
        self._dialect = dialect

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
        dialect, (messages, tools) = self._dialect, chat
        messages = messages if dialect.writer else list(map(_with_calls_as_text, messages))
        messages = messages if dialect.writes_results else _with_results_as_text(messages)
        if tools and not dialect.lists_tools:
            messages, tools = _with_tools_as_text(messages, tools, dialect), None
        messages = with_thoughts(
            dialect.syntax, messages if dialect.has_system_role else _without_system(messages)
        )
        with _deadline():
            text = self._rendered(messages, tools, variables)
        if variables.get(SWITCHES[0]) is False and variables.get("add_generation_prompt"):
            return dialect.without_thought(text)
        return text

    def _rendered(self, messages: Messages, tools: Messages | None, variables: dict[str, Any]) -> str:
        """Some templates need what the API leaves optional, or know few efforts, or one system turn."""
        try:
            return render(self._tokenizer, (messages, tools), variables)
        except Refusal:
            raise
        except KVPassError:
            fewer = {name: value for name, value in variables.items() if name != "reasoning_effort"}
        messages = [messages[0], *_without_system(messages[1:])]
        return render(self._tokenizer, (messages, tools and list(map(_filled_in, tools))), fewer)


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


def _filled_in(tool: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, "required": []} | tool["function"].get("parameters", {})
    if isinstance(properties := parameters["properties"], dict):
        parameters["properties"] = {
            name: {"description": ""} | (own if isinstance(own, dict) else {})
            for name, own in properties.items()
        }
    return tool | {"function": {"description": ""} | tool["function"] | {"parameters": parameters}}


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    calls = [Call(**call["function"]) for call in message.get("tool_calls", ())]
    others = {name: value for name, value in message.items() if name != "tool_calls"}
    return others | {"content": message["content"] + as_prompted(calls)}


def _with_results_as_text(messages: Messages) -> Messages:
    """A run of them is one turn, as some templates want the roles to take turns."""
    chat: Messages = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            chat.append({"role": "user", "content": "\n".join(results)})
        else:
            chat += run
    return chat


def _with_tools_as_text(messages: Messages, tools: Messages, dialect: Dialect) -> Messages:
    text = _INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=dialect.example or as_prompted([Call("the function's name", '{"an argument": "its value"}')]),
        results="" if dialect.writes_results else "Its result comes back in <tool_response> tags. ",
    )
    own = [messages[0]["content"]] if messages[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*own, text])}, *messages[len(own) :]]


def _without_system(messages: Messages) -> Messages:
    """What the system says becomes a part of the user's turn."""
    chat: Messages = []
    for before, message in zip([None, *messages], messages, strict=False):
        roles = {message["role"], before and before["role"]}
        if "system" in roles and roles <= {"system", "user"}:
            chat[-1]["content"] += "\n\n" + message["content"]
        else:
            chat.append(message | {"role": "user"} if message["role"] == "system" else message.copy())
    return chat
