"""The bodies of /tokenize and /detokenize. vLLM and llama.cpp name some of their fields differently."""

from typing import Literal

from pydantic import AliasChoices, Field, model_validator

from kvpass.serve.bodies import Addressed, ChatBody, Message, TokenIds


class TokenizeBody(ChatBody):
    """A chat, or else a text."""

    messages: list[Message] = Field([], fail_fast=True)
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))
    add_special_tokens: bool = Field(True, validation_alias=AliasChoices("add_special_tokens", "add_special"))
    add_generation_prompt: Literal[True] = True

    @model_validator(mode="after")
    def _has_one(self) -> "TokenizeBody":
        if (self.prompt is None) == (not self.messages):
            raise ValueError("it needs either prompt or messages")
        return self


class DetokenizeBody(Addressed):
    HAS_TOKEN_IDS = True

    tokens: TokenIds
