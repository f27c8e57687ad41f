"""What a request may say. A field that is not here is refused, unless it is null.

A list's or a dict's first error is its only one, as a million of them would take seconds to build.
"""

import itertools
import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from kvpass.text.images import IMAGE

MAX_CHOICES, MAX_STOPS, LONGEST_STOP, MAX_LOGPROBS, MAX_TOOLS = 128, 16, 1024, 20, 128
MAX_FIELDS, LONGEST_NAME = 256, 1024

# A template may repeat one for every message, and a salt is hashed in every look-up.
Name = Annotated[str, Field(max_length=LONGEST_NAME)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _few_fields(given: Any) -> Any:
    if isinstance(given, dict) and len(given) > MAX_FIELDS:
        raise ValueError(f"it has {len(given)} fields, and the limit is {MAX_FIELDS}")
    return given


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        given = _few_fields(given)
        return {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given


class Tolerant(Strict):
    """For what clients send back as a server gave it to them, with fields of all kinds."""

    model_config = ConfigDict(extra="ignore")


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] * bool(content) if isinstance(content, str) else content


def _url_in(part: Any) -> str | None:
    """If it is an image. Its `detail` is left to the model's processor."""
    if not (isinstance(part, dict) and part.get("type") == "image_url"):
        return None
    url = image.get("url") if isinstance(image := part.get("image_url"), dict) else image
    return url if isinstance(url, str) else None


def _joined_parts(content: Any) -> Any:
    """A mark stands for each image."""
    if not isinstance(content, list):
        return content
    kinds = [part.get("type") if isinstance(part, dict) else None for part in content]
    if others := [kind for kind in kinds if kind not in ("text", "refusal", "image_url")]:
        raise ValueError(
            f"a part of the type {str(others[0])[:40]!r} is not supported. Send texts and images"
        )
    texts = [
        part.get(kind) if _url_in(part) is None else IMAGE for part, kind in zip(content, kinds, strict=True)
    ]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(
            'a part must be like {"type": "text", "text": "Hello"} '
            'or {"type": "image_url", "image_url": {"url": "data:..."}}'
        )
    runs = itertools.groupby(texts, lambda text: text is IMAGE)
    return "".join(("" if are_images else "\n").join(run) for are_images, run in runs)


def _prompts(prompt: Any) -> Any:
    is_one = isinstance(prompt, str) or (isinstance(prompt, list) and prompt and type(prompt[0]) is int)
    if isinstance(prompt, list) and not is_one and len(prompt) > MAX_CHOICES:
        raise ValueError(f"there are {len(prompt)} prompts, and the limit is {MAX_CHOICES}")
    return [prompt] if is_one else prompt


def _biases(given: Any) -> Any:
    for token, bias in given.items() if isinstance(given, dict) else ():
        if not (re.fullmatch("[0-9]{1,9}", token) and type(bias) in (int, float) and -100 <= bias <= 100):
            raise ValueError(f"{token[:40]!r} must be a token id, with a number from -100 to 100")
    return given


class CalledFunction(Tolerant):
    name: Name
    arguments: str = "{}"


class ToolCall(Tolerant):
    id: Name = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Tolerant):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(_joined_parts)] = None
    name: Name | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: Name | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    audio: None = None
    function_call: None = None
    images: list[str] = Field([], exclude=True)  # the URLs in its content

    @model_validator(mode="before")
    @classmethod
    def _with_images(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        parts = content if isinstance(content := given.get("content"), list) else []
        return given | {"images": [url for url in map(_url_in, parts) if url is not None]}

    @model_validator(mode="after")
    def _says_something(self) -> "Message":
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant's messages may have tool_calls")
        if self.content is None and self.role != "assistant":
            raise ValueError("the message needs a content")
        return self


class Function(Strict):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False  # arguments follow the schema either way


def only_functions(given: Any, own: Collection[str | None] = ("function",)) -> Any:
    """Of a tool, whose type has to be one of these."""
    if isinstance(given, dict) and isinstance(kind := given.get("type"), str) and kind not in own:
        raise ValueError(
            f"the tool {kind[:80]!r} is not supported, as this server runs none. Send a function"
        )
    return given


class Tool(Strict):
    type: Literal["function"]
    function: Function
    cache_control: Any = Field(None, exclude=True)


class AllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class SomeTools(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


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
    include_obfuscation: bool = False  # it would only add padding


Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=LONGEST_STOP)]], Field(max_length=MAX_STOPS, fail_fast=True)
]
TokenIds = Annotated[list[int], Field(fail_fast=True)]


Temperature = Annotated[float, Field(ge=0, le=2)]


class Addressed(Strict):
    """What every route takes."""

    HAS_TOKEN_IDS: ClassVar[bool] = False
    PARAMS: ClassVar[Mapping[str, str]] = {}  # its own names for a chat's fields
    model: str | None = None


class Extensions(Addressed):
    """What every route that generates takes, though its own API may not have it."""

    stream: bool = False
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: Share | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    ignore_eos: bool = False
    cache_salt: Name | None = None


class ChatExtensions(Extensions):
    chat_template_kwargs: Annotated[dict[str, bool | int | float | str], BeforeValidator(_few_fields)] = {}
    # These ask nothing of the reply.
    metadata: dict[str, Any] = {}
    service_tier: str | None = None
    cache_control: Any = None

    def extensions(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ChatExtensions.model_fields}


class OpenAIHints(Strict):
    """These ask nothing of the reply."""

    user: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: dict[str, Any] = {}
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None


class Body(Extensions, OpenAIHints):
    """What a chat and a completion have in common."""

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()
    stop: Annotated[Stops, BeforeValidator(_listed)] = []
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[dict[str, float], BeforeValidator(_biases)] = {}
    response_format: ResponseFormat = ResponseFormat()


class CompletionBody(Body):
    HAS_TOKEN_IDS = True
    prompt: Annotated[list[str] | list[TokenIds], BeforeValidator(_prompts)] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False
    best_of: int = 1
    suffix: Literal[""] = ""


class ChatBody(Body, ChatExtensions):
    """Every protocol's chats are translated to this."""

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: list[Annotated[Tool, BeforeValidator(only_functions)]] = Field(
        [], max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: Literal["none", "auto", "required"] | Tool | SomeTools = "auto"
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = Field(["text"], fail_fast=True)
    reasoning_effort: Effort | None = None
    # Beyond OpenAI's.
    continue_final_message: bool = False
    # These ask nothing of the reply, or only what no open model has learnt.
    store: bool = False
    prediction: dict[str, Any] = {}
    verbosity: Literal["low", "medium", "high"] | None = None

    # A translation sets these.
    _thinks: bool | None = None
    _fits_max_tokens: bool = False  # to the context, as its API has no error for that

    def with_rules(self, thinks: bool | None = None) -> "ChatBody":
        self._thinks, self._fits_max_tokens = thinks, True
        return self

    @property
    def thinks(self) -> bool | None:
        """None leaves it to the template."""
        return (
            self.reasoning_effort != "none"
            if self._thinks is None and self.reasoning_effort
            else self._thinks
        )

    @property
    def fits_max_tokens(self) -> bool:
        return self._fits_max_tokens

    @property
    def has_images(self) -> bool:
        return any(message.images for message in self.messages)
