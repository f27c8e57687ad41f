"""What a chat has said so far."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel

from kvpass.cli.decoding import Decoding
from kvpass.cli.replying import Replier
from kvpass.errors import KVPassError
from kvpass.text.images import IMAGE, ProcessedImages, tokenizer_of
from kvpass.text.prompts import encode, end_tokens
from kvpass.text.syntax.history import THOUGHT_FIELD, with_thoughts
from kvpass.text.syntax.learning import learn
from kvpass.text.syntax.reader import Piece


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
        self._dialect = learn(self._tokenizer, end_tokens(model, self._tokenizer))
        self._replier = Replier(model, self._tokenizer, decoding, dialect=self._dialect)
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

    def reply(self, line: str, on_piece: Callable[[Piece], None] | None) -> dict[str, Any]:
        asked = [*self._history, {"role": "user", "content": IMAGE * self._unsent + line}]
        prompt = encode(self._tokenizer, with_thoughts(self._dialect.syntax, asked), images=self._images)
        reply = self._replier.reply(prompt[0].tolist(), on_piece, self._images)
        answer = {"role": "assistant", "content": reply["text"], THOUGHT_FIELD: reply.get("thought")}
        self._history, self._unsent = [*asked, answer], 0
        return reply
