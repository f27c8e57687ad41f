"""Where a command's prompts come from, and how they become tokens."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvpass.cli.prompt_files import STANDARD_INPUT, Entry, is_json_lines, read_json_lines, read_prompt
from kvpass.errors import KVPassError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from kvpass.text.images import ProcessedImages

System = Annotated[str | None, typer.Option(metavar="text", help="A system prompt.")]


@dataclass(frozen=True)
class Prompting:
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="If left out, it is read from standard input.")
    ] = None
    file: Annotated[
        Path | None,
        typer.Option(
            "--file", "-f", metavar="file", help="A text that is the prompt, or comes before PROMPT."
        ),
    ] = None
    batch: Annotated[
        Path | None, typer.Option(metavar="file", help="JSON Lines with a prompt each; - is standard input.")
    ] = None
    system: System = None
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False

    def __post_init__(self) -> None:
        if self.raw and self.system is not None:
            raise KVPassError(
                "--system needs the chat template, which --raw turns off. Leave out one of them."
            )
        if self._lines and (self.prompt is not None or (self.batch and self.file)):
            raise KVPassError("JSON Lines hold all the prompts. Leave out PROMPT and any other file.")
        check_arguments(self.prompt, self.system)

    @property
    def is_batch(self) -> bool:
        return self._lines is not None

    @property
    def _lines(self) -> Path | None:
        return self.batch or (self.file if self.file and is_json_lines(self.file) else None)

    def read(self) -> list[Entry]:
        if self._lines:
            return read_json_lines(self._lines)
        if self.prompt is None and self.file is None and sys.stdin.isatty():
            raise KVPassError("There is no prompt. Give PROMPT, --file or --batch, or pipe a text in.")
        if self.prompt == "":
            raise KVPassError("The prompt is empty. Give it some text.")
        is_piped = self.prompt == "-" or (self.prompt is None and self.file is None)
        parts = [
            read_prompt(self.file) if self.file else None,
            read_prompt(STANDARD_INPUT) if is_piped else self.prompt,
        ]
        return [Entry("\n\n".join(filter(None, parts)))]

    def tokens_of(
        self, entry: Entry, tokenizer: "PreTrainedTokenizerBase", images: "ProcessedImages | None" = None
    ) -> list[int]:
        from kvpass.text.images import IMAGE
        from kvpass.text.prompts import encode

        prompt = IMAGE * len(images.texts) + str(entry.prompt) if images else entry.prompt
        if isinstance(prompt, str) and (
            self.system is not None or (tokenizer.chat_template and not self.raw)
        ):
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list) and self.system is not None and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": self.system}, *prompt]
        try:
            if not (tokens := encode(tokenizer, prompt, images=images)[0].tolist()):
                raise KVPassError("The tokenizer makes no token of it. Give it more text.")
        except KVPassError as error:
            raise KVPassError(f"{entry.place}: {error}") from None
        return tokens


def check_arguments(*texts: str | None) -> None:
    try:
        "".join(filter(None, texts)).encode()
    except UnicodeError:
        raise KVPassError(
            "An argument is not text in this terminal's encoding. Use a UTF-8 locale."
        ) from None
