"""From OpenAI's messages and tools to what a chat template takes."""

import inspect
import itertools
import json
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from transformers import PreTrainedTokenizerBase

from kvpass.serve.bodies import Message, Tool
from kvpass.serve.call_syntax import PROMPTED, Call, Messages, syntax_of
from kvpass.serve.context import Context
from kvpass.serve.parsing import JsonReader
from kvpass.serve.refusal import Refusal
from kvpass.text.control_tokens import Chat, ControlTokens
from kvpass.text.images import ProcessedImages, with_parts
from kvpass.text.prompts import render

RENDERING_SECONDS = 30
_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, reply with nothing but:
{example}
Its result comes back in <tool_response> tags. If no function is needed, answer as usual."""


class ChatFormat:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, end_tokens: Sequence[int], context: Context
    ) -> None:
        self._tokenizer, self._context, self._controls = tokenizer, context, ControlTokens(tokenizer)
        own = syntax_of(self._probe, list(filter(None, (tokenizer.decode([end]) for end in end_tokens))))
        self.syntax, self._knows_tools = own or PROMPTED, own is not None
        probe = [{"role": "system", "content": "Ω"}, {"role": "user", "content": "Hello"}]
        self._knows_system = "Ω" in (self._probe(probe, None) or "")

    def encode(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        variables: dict[str, Any],
        images: ProcessedImages | None = None,
    ) -> list[int]:
        """`variables` are the template's own."""
        if taken := variables.keys() & {
            "messages",
            "self",
            *self._tokenizer.special_tokens_map,
            *inspect.signature(self._tokenizer.apply_chat_template).parameters,
        }:
            raise Refusal(
                f"chat_template_kwargs may not set {min(taken)}. Leave it out.", "chat_template_kwargs"
            )
        texts = [*(message.content for message in messages), *(tool.function.description for tool in tools)]
        self._context.check_characters(sum(map(len, filter(None, texts))), "messages")
        described = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in tools]
        reader = JsonReader(self._context.tokens) if self._knows_tools else None
        return self._controls.encode(
            self._render,
            ([_for_template(message, reader) for message in messages], described or None),
            variables | {"add_generation_prompt": True},
            lambda text: self._context.check_text(text, "messages"),
            images,
        )

    def _render(self, chat: Chat, variables: dict[str, Any]) -> str:
        """The tags that it writes for a template without tools are the model's own tokens, if it has such."""
        messages, tools = chat if self._knows_tools else (_with_tools_as_text(*chat), None)
        messages = messages if self._knows_system else _without_system(messages)
        with _deadline():
            return render(self._tokenizer, (messages, tools), variables)

    def _probe(self, messages: Messages, tools: list[dict[str, Any]] | None) -> str | None:
        try:
            return self._tokenizer.apply_chat_template(
                with_parts(self._tokenizer, messages), tools=tools, tokenize=False
            )
        except Exception:  # a template may raise anything at what it does not expect
            return None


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


def _for_template(message: Message, reader: JsonReader | None) -> dict[str, Any]:
    """Without a reader, a call's arguments stay a text."""
    fields: dict[str, Any] = message.model_dump(exclude_defaults=True) | {
        "role": "system" if message.role == "developer" else message.role,
        "content": message.content or "",
    }
    if message.tool_calls:
        fields["tool_calls"] = [call.model_dump() for call in message.tool_calls]
    if reader:
        for call in fields.get("tool_calls", ()):
            call["function"]["arguments"] = _parsed(call["function"]["arguments"], reader)
    return fields


def _parsed(arguments: str, reader: JsonReader) -> Any:
    try:
        return reader.read(arguments or "{}", "messages")
    except ValueError:
        return arguments  # as of a call that was cut short


def _with_tools_as_text(messages: Messages, tools: list[dict[str, Any]] | None) -> Messages:
    chat: Messages = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:  # in one turn, as some templates want the roles to take turns
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            chat.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in run:
            calls = [Call(**call["function"]) for call in message.get("tool_calls", ())]
            text = message["content"] + (PROMPTED.write(calls) if calls else "")
            chat.append({"role": message["role"], "content": text})
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = PROMPTED.write([Call("the function's name", '{"an argument": "its value"}')])
        own = [chat.pop(0)["content"]] if chat[0]["role"] == "system" else []
        chat.insert(
            0,
            {
                "role": "system",
                "content": "\n\n".join([*own, _INSTRUCTIONS.format(tools=listed, example=example)]),
            },
        )
    return chat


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
