"""What a chat has said so far."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from kvpass.cli.decoding import Decoding
from kvpass.cli.replying import Replier
from kvpass.errors import KVPassError
from kvpass.text.images import IMAGE, ProcessedImages, tokenizer_of
from kvpass.text.prompts import encode


class Conversation:
    """A method that raises leaves it as it was."""

    def __init__(
        self, model: PreTrainedModel, processor: Any, decoding: Decoding, system: str | None
    ) -> None:
        self._processor, self._tokenizer = processor, tokenizer_of(processor)
        if not self._tokenizer.chat_template:
            raise KVPassError(
                f"{model.name_or_path} has no chat template. "
                "Use an instruction-tuned model, or kvpass generate."
            )
        self._replier = Replier(model, self._tokenizer, decoding)
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.reset()

    def reset(self) -> None:
        self._history, self._unsent = self._opening, 0
        self.pictures: list[Any] = []
        self._images: ProcessedImages | None = None

    def attach(self, pictures: list[Any]) -> None:
        """To the next turn."""
        every = [*self.pictures, *pictures]
        self._images, self.pictures = ProcessedImages(self._processor, every), every
        self._unsent += len(pictures)

    def reply(self, line: str, on_text: Callable[[str], None] | None) -> dict[str, Any]:
        asked = [*self._history, {"role": "user", "content": IMAGE * self._unsent + line}]
        prompt = encode(self._tokenizer, asked, images=self._images)[0].tolist()
        reply = self._replier.reply(prompt, on_text, self._images)
        self._history, self._unsent = [*asked, {"role": "assistant", "content": reply["text"]}], 0
        return reply
