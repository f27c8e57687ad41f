"""Texts and chats, as users give them, to token ids."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from kvpass.errors import KVPassError

Prompt = str | list[dict[str, Any]]


def encode(tokenizer: PreTrainedTokenizerBase, prompt: Prompt, awaits_reply: bool = True) -> Tensor:
    """[1, tokens]"""
    if isinstance(prompt, str):
        return tokenizer(prompt, return_tensors="pt", verbose=False)["input_ids"]
    if not isinstance(prompt, list) or not all(isinstance(message, dict) for message in prompt):
        raise KVPassError(
            f"A prompt must be a text or a list of chat messages, but one is {type(prompt).__name__}."
        )
    chat = tokenizer.apply_chat_template(
        prompt, add_generation_prompt=awaits_reply, return_dict=True, return_tensors="pt"
    )
    return chat["input_ids"]
