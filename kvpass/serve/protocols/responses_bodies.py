"""The body of OpenAI's Responses API, and the chat that it stands for."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from kvpass.serve.bodies import (
    MAX_LOGPROBS,
    MAX_TOOLS,
    ChatBody,
    ChatExtensions,
    Effort,
    Function,
    Name,
    OpenAIHints,
    Strict,
    Tolerant,
    ToolName,
    as_parts,
    only_functions,
)
from kvpass.serve.parsing import validated
from kvpass.serve.protocols.reply import ENCODER, Json
from kvpass.serve.refusal import Refusal

_LOGPROBS = "message.output_text.logprobs"


class Text(Tolerant):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def as_part(self) -> Json:
        return {"type": "text", "text": self.text}


class Refused(Tolerant):
    type: Literal["refusal"]
    refusal: str

    def as_part(self) -> Json:
        return {"type": "text", "text": self.refusal}


class Image(Tolerant):
    type: Literal["input_image"]
    image_url: str

    def as_part(self) -> Json:
        return {"type": "image_url", "image_url": self.image_url}


Parts = Annotated[
    list[Annotated[Text | Refused | Image, Field(discriminator="type")]],
    Field(fail_fast=True),
    BeforeValidator(as_parts),
]


class Message(Tolerant):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts


class Reasoning(Tolerant):
    type: Literal["reasoning"]
    content: list[Text] = Field([], fail_fast=True)
    summary: list[Text] = Field([], fail_fast=True)


class Call(Tolerant):
    type: Literal["function_call"]
    call_id: Name
    name: Name
    arguments: str = "{}"


class CallOutput(Tolerant):
    type: Literal["function_call_output"]
    call_id: Name
    output: Parts


def _with_type(item: Any) -> Any:
    if isinstance(item, dict) and item.get("type") == "item_reference":
        raise ValueError("an item cannot be looked up by its id. Send the item, or previous_response_id")
    return item | {"type": "message"} if isinstance(item, dict) and item.get("type") is None else item


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Item = Annotated[
    Message | Reasoning | Call | CallOutput, Field(discriminator="type"), BeforeValidator(_with_type)
]


class Tool(Function):
    type: Literal["function"]
    # These ask nothing of the reply.
    allowed_callers: list[str] = Field([], fail_fast=True)
    defer_loading: bool = False
    output_schema: Any = None


class NamedChoice(Strict):
    type: Literal["function"]
    name: ToolName

    def for_chat(self) -> Json:
        return {"type": "function", "function": {"name": self.name}}


class AllowedChoice(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedChoice] = Field(max_length=MAX_TOOLS, fail_fast=True)

    def for_chat(self) -> Json:
        tools = [tool.for_chat() for tool in self.tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": self.mode, "tools": tools}}


class Format(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "Format":
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError('the type "json_schema" and the field schema go together')
        return self


class TextConfig(Strict):
    format: Format = Format()
    verbosity: Literal["low", "medium", "high"] | None = None


class ReasoningConfig(Tolerant):
    """A thought is returned whole, whatever summary is asked for."""

    effort: Effort | None = None


class ResponsesBody(ChatExtensions, OpenAIHints):
    PARAMS: ClassVar[Mapping[str, str]] = {"messages": "input", "response_format": "text.format"}

    input: Annotated[list[Item], Field(fail_fast=True), BeforeValidator(_as_items)] = []
    instructions: str | None = None
    previous_response_id: Name | None = None
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[Annotated[Tool, BeforeValidator(only_functions)]] = Field(
        [], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: list[str] = Field([], fail_fast=True)
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    background: Literal[False] = False
    # These ask nothing of a reply whose prompt fits.
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: Any = None
    max_tool_calls: int | None = None  # of tools that a server runs
    stream_options: dict[str, Any] = {}
    client_metadata: Any = None
    storage_routing: Any = None

    def as_chat(self, history: Sequence[Json]) -> ChatBody:
        """`history` is all its messages but the instructions."""
        for name in ("metadata", "tools", "text"):  # a response repeats them
            try:
                ENCODER.encode(self.model_dump(include={name}))
            except ValueError:
                raise Refusal(f"{name} has a number that is too large for a float.", name) from None
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        functions = (tool.model_dump(include=set(Function.model_fields)) for tool in self.tools)
        form, choice = self.text.format, self.tool_choice
        schema = None if form.definition is None else {"schema": form.definition}
        chat = self.extensions() | {
            "messages": [*system, *history],
            "max_tokens": self.max_output_tokens,
            "tools": [{"type": "function", "function": function} for function in functions],
            "tool_choice": choice if isinstance(choice, str) else choice.for_chat(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "response_format": {"type": form.type, "json_schema": schema},
            "logprobs": _LOGPROBS in self.include or self.top_logprobs > 0,
            "top_logprobs": self.top_logprobs,
        }
        return validated(ChatBody, chat).with_rules()


def as_messages(items: Sequence[Item]) -> list[Json]:
    """A thought, a text and calls in a row are one turn of the assistant's."""
    messages: list[Json] = []
    for item in items:
        if isinstance(item, CallOutput):
            parts = [part.as_part() for part in item.output]
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": parts})
            continue
        if isinstance(item, Message) and item.role != "assistant":
            messages.append({"role": item.role, "content": [part.as_part() for part in item.content]})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        turn = messages[-1]
        if isinstance(item, Reasoning):
            turn["reasoning_content"] = "".join(part.text for part in item.content or item.summary) or None
        elif isinstance(item, Call):
            turn["tool_calls"].append(
                {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            )
        else:
            turn["content"] += [part.as_part() for part in item.content]
    return messages
