"""Texts and chats, as users give them, to token ids."""

import copy
import functools
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvpass.errors import KVPassError
from kvpass.text.control_tokens import Chat, ControlTokens
from kvpass.text.images import IMAGE, ProcessedImages, tokenizer_of, with_parts
from kvpass.upstream.transformers_private import let_template_change_lists

Prompt = str | list[dict[str, Any]]


def encode(
    tokenizer: PreTrainedTokenizerBase,
    prompt: Prompt,
    awaits_reply: bool = True,
    images: ProcessedImages | None = None,
) -> Tensor:
    """[1, tokens]. In a chat's messages, what spells a control token stays text."""
    tokenizer = tokenizer_of(tokenizer)
    if isinstance(prompt, str):
        for text in images.texts if images else ():
            prompt = prompt.replace(IMAGE, text, 1)
        return tokenizer(prompt, return_tensors="pt", verbose=False)["input_ids"]
    if not isinstance(prompt, list) or not all(isinstance(message, dict) for message in prompt):
        raise KVPassError(
            f"A prompt must be a text or a list of chat messages, but one is {type(prompt).__name__}."
        )
    if not tokenizer.chat_template:
        raise KVPassError("This model has no chat template. Give it a plain text to continue.")
    ids = ControlTokens(tokenizer).encode(
        functools.partial(render, tokenizer),
        (prompt, None),
        {"add_generation_prompt": awaits_reply},
        images=images,
    )
    return torch.tensor([ids], dtype=torch.long)


def render(tokenizer: PreTrainedTokenizerBase, chat: Chat, variables: dict[str, Any]) -> str:
    messages, tools = copy.deepcopy(chat) if let_template_change_lists(tokenizer, chat[1]) else chat
    try:
        return tokenizer.apply_chat_template(
            with_parts(tokenizer, messages), tools=tools, tokenize=False, **variables
        )
    except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise KVPassError(
            f"The model's chat template refuses these messages ({str(error)[:300]}). Change them."
        ) from error


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The generation config's, and the tokenizer's own: many fine-tunes keep their base model's config."""
    named = model.generation_config.eos_token_id
    ids = [*([named] if isinstance(named, int) else named or ()), tokenizer.eos_token_id]
    return [id_ for id_ in dict.fromkeys(ids) if id_ is not None]
