"""Images in a chat. Until the template runs, one is a mark in its message's text."""

import functools
import secrets
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import render_jinja_template

from kvpass.errors import NO_PROCESSOR, KVPassError

# No user can spell it.
IMAGE = f"{secrets.randbelow(10**30):030}"


def tokenizer_of(given: Any) -> PreTrainedTokenizerBase:
    """From a processor, or from itself."""
    return given if isinstance(given, PreTrainedTokenizerBase) else getattr(given, "tokenizer", given)


def with_parts(tokenizer: PreTrainedTokenizerBase, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A content becomes a list of parts if it has an image, or if the template reads nothing else."""
    always = (
        isinstance(template := tokenizer.chat_template, str)
        and "image" in template
        and _needs_parts(template)
    )

    def parts(text: str) -> list[dict[str, str]]:
        pairs = ([{"type": "image"}, {"type": "text", "text": piece}] for piece in text.split(IMAGE))
        return [part for pair in pairs for part in pair if part.get("text") != "" or not text][1:]

    return [
        message | {"content": parts(text)}
        if isinstance(text := message.get("content"), str) and (always or IMAGE in text)
        else message
        for message in messages
    ]


@functools.lru_cache(16)
def _needs_parts(template: str) -> bool:
    def shows(content: Any) -> bool:
        try:
            return (
                "Ω"
                in render_jinja_template([[{"role": "user", "content": content}]], chat_template=template)[0][
                    0
                ]
            )
        except Exception:  # a template may raise anything at what it does not expect
            return False

    return not shows("Ω") and shows([{"type": "text", "text": "Ω"}])


class ProcessedImages:
    """What a processor makes of one prompt's images."""

    def __init__(self, processor: Any, images: Sequence[Any]) -> None:
        if obstacle := getattr(processor, NO_PROCESSOR, None):
            raise KVPassError(f"The model's processor cannot be loaded: {obstacle}. Install that.")
        if processor is tokenizer_of(processor) or not getattr(processor, "image_token", None):
            raise KVPassError(
                "This model takes no images. Leave them out, or use an image-text-to-text model."
            )
        tokenizer, self.placeholder = processor.tokenizer, str(processor.image_token)
        # A token between them shows where each image's own end.
        between, text = tokenizer.eos_token_id, tokenizer.eos_token.join([self.placeholder] * len(images))
        try:
            given = processor(
                text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt"
            )
        except (ValueError, ArithmeticError) as error:
            raise KVPassError(
                f"The model's processor refuses an image ({str(error)[:200]}). Change its size."
            ) from None
        ids = given.pop("input_ids")
        given.pop("attention_mask", None)
        spelt = tokenizer.decode(ids[0], clean_up_tokenization_spaces=False)
        self.texts: list[str] = spelt.split(tokenizer.eos_token)  # that each one's placeholder stands for
        tokens = ids[0].tolist()
        self._types = {
            name: {
                token: kind for token, kind in zip(tokens, own[0].tolist(), strict=True) if token != between
            }
            for name, own in given.items()
            if name.endswith("token_type_ids")
        }
        self._pixels = {name: own for name, own in given.items() if name not in self._types}

    def inputs_for(self, ids: list[int]) -> dict[str, Tensor]:
        """For the model, beside the whole prompt's ids."""
        types = {
            name: torch.tensor([[own.get(token, 0) for token in ids]]) for name, own in self._types.items()
        }
        return self._pixels | types
