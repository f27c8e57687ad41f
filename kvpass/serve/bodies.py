"""What a request may say. A field that is not here is refused, unless it is null."""

import json
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from kvpass.serve.refusal import Refusal

MOST_CHOICES, MOST_STOPS, LONGEST_STOP, MOST_LOGPROBS, MOST_TOOLS = 128, 16, 1024, 20, 128


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


class Tolerant(Strict):
    """For what clients send back as a server gave it to them, with fields of all kinds."""

    model_config = ConfigDict(extra="ignore")


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _joined_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
    if others := [kind for kind in kinds if kind not in ("text", "refusal")]:
        raise ValueError(f"a part of the type {str(others[0])[:40]!r} is not supported. Send only text parts")
    texts = [part.get(kind) for part, kind in zip(content, kinds, strict=True)]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('a part must be like {"type": "text", "text": "Hello"}')
    return "\n".join(texts)


def _prompts(prompt: Any) -> Any:
    is_one = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and type(prompt[0]) is int)
    return [prompt] if is_one else prompt


class CalledFunction(Tolerant):
    name: str
    arguments: str = "{}"


class ToolCall(Tolerant):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Tolerant):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_joined_parts)] = None
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    @model_validator(mode="after")
    def _says_something(self) -> "Message":
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant's messages may have tool_calls")
        if self.content is None and self.role != "assistant":
            raise ValueError("the message needs a content")
        return self


class Function(Strict):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False  # arguments follow the schema either way


class Tool(Strict):
    type: Literal["function"]
    function: Function


class JsonSchema(Strict):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type "json_schema" and the field json_schema go together')
        return self

    @property
    def definition(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]


class Body(Strict):
    """What both routes take."""

    model: str | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[list[Annotated[str, Field(max_length=LONGEST_STOP)]], BeforeValidator(_listed)] = Field(
        [], max_length=MOST_STOPS
    )
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: Share | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    response_format: ResponseFormat = ResponseFormat()
    # Beyond OpenAI's.
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: Share | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    ignore_eos: bool = False
    cache_salt: str | None = None
    # These ask nothing of the reply.
    user: str | None = None


class CompletionBody(Body):
    prompt: Annotated[list[str] | list[list[int]], BeforeValidator(_prompts)] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    echo: bool = False
    best_of: int = 1
    suffix: Literal[""] = ""


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    tools: list[Tool] = Field([], max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = ["text"]
    store: Literal[False] = False
    chat_template_kwargs: dict[str, bool | int | float | str] = {}  # beyond OpenAI's
    # These ask nothing of the reply.
    metadata: dict[str, Any] = {}
    prediction: dict[str, Any] = {}
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None


Kind = TypeVar("Kind", bound=Body)


def parse(kind: type[Kind], data: bytes) -> Kind:
    try:
        # pydantic's reader, unlike Python's, refuses lone surrogates and endless nesting.
        given = from_json(data.decode(json.detect_encoding(data)), allow_inf_nan=False)
    except (ValueError, TypeError) as error:
        raise Refusal(f"The body is not JSON: {error}.") from None
    if not isinstance(given, dict):
        raise Refusal("The body must be a JSON object.")
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        errors = error.errors(include_input=False)
    # Of a union's members, the one that the value came closest to.
    first = max((e for e in errors if e["loc"][:1] == errors[0]["loc"][:1]), key=lambda e: len(e["loc"]))
    # A union's members are named in the path, and mean nothing to a client.
    param = ".".join(str(part)[:80] for part in first["loc"] if "[" not in str(part) and part != "Tool")
    if first["type"] in ("extra_forbidden", "none_required"):
        raise Refusal(f"This server does not support {param}. Leave it out.", param, "unsupported_parameter")
    raise Refusal(f"{param}: {first['msg'].removeprefix('Value error, ')}.", param, "invalid_value")
