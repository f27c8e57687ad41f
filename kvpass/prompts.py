"""Texts and chats, as users give them, to token ids."""

from typing import Any

from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvpass.errors import KVPassError

Prompt = str | list[dict[str, Any]]


def encode(
    tokenizer: PreTrainedTokenizerBase,
    prompt: Prompt,
    awaits_reply: bool = True,
    tools: list[dict[str, Any]] | None = None,
    variables: dict[str, Any] | None = None,  # for the chat template
) -> Tensor:
    """[1, tokens]. In a chat's messages, what spells a control token stays text."""
    if isinstance(prompt, str):
        return tokenizer(prompt, return_tensors="pt", verbose=False)["input_ids"]
    if not isinstance(prompt, list) or not all(isinstance(message, dict) for message in prompt):
        raise KVPassError(
            f"A prompt must be a text or a list of chat messages, but one is {type(prompt).__name__}."
        )
    if not tokenizer.chat_template:
        raise KVPassError("This model has no chat template. Give it a plain text to continue.")
    settings = {"return_dict": True, "return_tensors": "pt", "tokenizer_kwargs": {"verbose": False}}
    try:
        chat = tokenizer.apply_chat_template(
            prompt,
            add_generation_prompt=awaits_reply,
            sanitize_control_tokens=True,
            tools=tools,
            **settings | (variables or {}),
        )
    except (TemplateError, TypeError, ValueError, LookupError) as error:
        raise KVPassError(
            f"The model's chat template refuses these messages ({error}). Change them."
        ) from error
    return chat["input_ids"]


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    ids = model.generation_config.eos_token_id
    ids = tokenizer.eos_token_id if ids is None else ids
    return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)
