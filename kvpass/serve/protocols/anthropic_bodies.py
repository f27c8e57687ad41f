"""The body of Anthropic's Messages API, and the chat that it stands for."""

import itertools
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from kvpass.serve.bodies import (
    MAX_TOOLS,
    ChatBody,
    ChatExtensions,
    Effort,
    Name,
    Stops,
    Strict,
    Tolerant,
    ToolName,
    as_parts,
    only_functions,
)
from kvpass.serve.parsing import validated
from kvpass.serve.protocols.reply import Json


class Text(Tolerant):
    type: Literal["text"]
    text: str

    def as_part(self) -> Json:
        return {"type": "text", "text": self.text}


class ImageSource(Tolerant):
    type: Literal["base64", "url"]
    media_type: Name = ""
    data: str = ""
    url: str = ""


class Image(Tolerant):
    type: Literal["image"]
    source: ImageSource

    def as_part(self) -> Json:
        own = self.source
        return {
            "type": "image_url",
            "image_url": own.url if own.type == "url" else f"data:;base64,{own.data}",
        }


class TextSource(Tolerant):
    type: Literal["text"]
    data: str


class Document(Tolerant):
    type: Literal["document"]
    source: TextSource
    title: str = ""
    context: str = ""

    def as_part(self) -> Json:
        return {"type": "text", "text": "\n".join(filter(None, (self.title, self.context, self.source.data)))}


class Thinking(Tolerant):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Tolerant):
    type: Literal["tool_use"]
    id: Name
    name: Name
    input: dict[str, Any]


class ToolResult(Tolerant):
    type: Literal["tool_result"]
    tool_use_id: Name
    content: Annotated[
        list[Annotated[Text | Image | Document, Field(discriminator="type")]],
        Field(fail_fast=True),
        BeforeValidator(as_parts),
    ] = []
    is_error: bool = False


Block = Annotated[Text | Image | Document | Thinking | ToolUse | ToolResult, Field(discriminator="type")]


class Message(Tolerant):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], Field(fail_fast=True), BeforeValidator(as_parts)]

    @model_validator(mode="after")
    def _has_its_own_blocks(self) -> "Message":
        others = (ToolResult,) if self.role == "assistant" else (ToolUse, Thinking)
        for block in (block for block in self.content if isinstance(block, others)):
            raise ValueError(f"a message of the role {self.role} may have no {block.type} block")
        return self


class Tool(Strict):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] = Field([], fail_fast=True)
    strict: bool = False
    # These ask nothing of the reply.
    cache_control: Any = None
    defer_loading: bool = False
    eager_input_streaming: bool = False
    allowed_callers: list[str] = Field([], fail_fast=True)

    def as_function(self) -> Json:
        examples = [f"Example: {json.dumps(own, ensure_ascii=False)}" for own in self.input_examples]
        description = "\n".join(filter(None, (self.description, *examples))) or None
        function = {"name": self.name, "description": description, "parameters": self.input_schema}
        return {"type": "function", "function": function | {"strict": self.strict}}


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _has_its_name(self) -> "ToolChoice":
        if (self.type == "tool") != (self.name is not None):
            raise ValueError('the type "tool" and the field name go together')
        return self


class ThinkingConfig(Tolerant):
    type: Literal["enabled", "adaptive", "disabled"]


class Format(Strict):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Strict):
    effort: Effort | None = None
    format: Format | None = None
    task_budget: Any = None  # a hint for the whole of an agent's run


class CountBody(ChatExtensions):
    PARAMS: ClassVar[Mapping[str, str]] = {"response_format": "output_config.format"}

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    system: Annotated[list[Text], Field(fail_fast=True), BeforeValidator(as_parts)] = []
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Stops = []
    tools: list[Annotated[Tool, BeforeValidator(lambda tool: only_functions(tool, ["custom"]))]] = Field(
        [], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # its earlier name
    mcp_servers: list[Any] = Field([], max_length=0)
    # These ask nothing of the reply.
    context_management: Any = None
    diagnostics: Any = None
    inference_geo: str | None = None
    speed: str | None = None

    def as_chat(self) -> ChatBody:
        messages = list(_turns([Message(role="system", content=[*self.system]), *self.messages]))
        choice, form = self.tool_choice, self.output_config.format or self.output_format
        named = {"type": "function", "function": {"name": choice.name}}
        last = messages[-1] if messages else {}
        chat = self.extensions() | {
            "messages": messages,
            "continue_final_message": last.get("role") == "assistant" and not last["tool_calls"],
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": [tool.as_function() for tool in self.tools],
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort,
            "response_format": form and {"type": "json_schema", "json_schema": {"schema": form.definition}},
        }
        return validated(ChatBody, chat).with_rules(
            self.thinking.type != "disabled" if self.thinking else None
        )


class MessagesBody(CountBody):
    max_tokens: int = Field(ge=1)


def _turns(messages: list[Message]) -> Iterator[Json]:
    """A run of one role is one turn, whose results come first."""
    for role, run in itertools.groupby(messages, lambda message: message.role):
        blocks = [block for message in run for block in message.content]
        for result in (block for block in blocks if isinstance(block, ToolResult)):
            parts = [{"type": "text", "text": "Error:"}] * result.is_error + [
                own.as_part() for own in result.content
            ]
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": parts}
        parts = [block.as_part() for block in blocks if isinstance(block, Text | Image | Document)]
        thought = "".join(block.thinking for block in blocks if isinstance(block, Thinking))
        calls = [
            {
                "id": use.id,
                "function": {"name": use.name, "arguments": json.dumps(use.input, ensure_ascii=False)},
            }
            for use in blocks
            if isinstance(use, ToolUse)
        ]
        if parts or calls or thought:
            yield {"role": role, "content": parts, "reasoning_content": thought or None, "tool_calls": calls}
