"""From a choice's tokens to its deltas: thought, text, logprobs and tool calls."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from kvpass.serve.logprobs import TokenLogprob, logprobs_of
from kvpass.text.stream import Detokenizer
from kvpass.text.syntax.reader import Piece, Reader
from kvpass.text.syntax.reply_stream import ReplyStream


@dataclass
class Delta:
    """What a choice has to say since its last one."""

    index: int
    pieces: list[Piece] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish_reason: str | None = None
    stop: str | None = None  # the stop string that it has ended at
    error: Exception | None = None

    def all_of(self, kind: str) -> str:
        return "".join(piece.text for piece in self.pieces if piece.kind == kind)

    def joined(self) -> list[Piece]:
        """With each run of a kind as one."""
        runs = groupby(self.pieces, lambda piece: piece.kind)
        return [Piece(kind, "".join(piece.text for piece in run)) for kind, run in runs]


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """What all choices of a request have in common."""

    detokenizer: Detokenizer
    stops: Collection[str]
    end_tokens: Collection[int]
    streams: bool
    top_logprobs: int | None  # None without logprobs
    continues_prompt: bool
    new_reader: Callable[[], Reader] | None  # in a chat


class Prompt(NamedTuple):
    tokens: list[int]
    max_tokens: int  # new ones
    echo: str = ""
    offsets: Sequence[int] = ()  # where each token begins in the echo, if it is scored


class OutputProcessor:
    """Fills `delta`. Only the text has logprobs, and each waits for as long as its text is held back."""

    def __init__(self, index: int, prompt: Prompt, options: OutputOptions) -> None:
        self.options, self.prompt = options, prompt
        first = [TokenLogprob(prompt.tokens[0], None, {})] if prompt.offsets else []
        self.delta = Delta(index, [Piece("text", prompt.echo)] * bool(prompt.echo), first)
        self.thought_tokens = 0
        reader, context = (
            options.new_reader and options.new_reader(),
            prompt.tokens * options.continues_prompt,
        )
        self._stream, self._has_called = (
            ReplyStream(options.detokenizer, reader, options.stops, context),
            False,
        )
        self._held: deque[TokenLogprob] = deque()

    def add_prompt_logprobs(self, start: int, logits: Tensor) -> None:
        after = slice(start + 1, start + 1 + len(logits))
        tokens, offsets = self.prompt.tokens[after], self.prompt.offsets[after]
        self.delta.logprobs[start + 1 :] = logprobs_of(
            logits, tokens, offsets, self.options.top_logprobs or 0
        )

    def add_logprob(self, token: int, logits: Tensor) -> None:
        """Before the token's text."""
        options, offset = self.options, len(self.prompt.echo) + self._stream.length
        # Harnesses that score a prompt take the last entry for the new token's, whichever that is.
        if options.top_logprobs is not None and (options.continues_prompt or token not in options.end_tokens):
            self._held += logprobs_of(logits[None], [token], [offset], options.top_logprobs)

    def add_text(self, token: int) -> bool:
        """Returns whether the text has reached a stop string."""
        self._show(self._stream.add(token))
        self.thought_tokens += self._stream.part == "thought"
        return self._stream.stop is not None

    def finish(self, reason: str) -> None:
        self._show(self._stream.finish(is_whole=reason == "stop"))
        delta, self.delta.stop = self.delta, self._stream.stop
        if delta.stop is None and self._stream.part == "text":
            delta.logprobs += self._held
        delta.finish_reason = "tool_calls" if self._has_called and reason == "stop" else reason

    def take_delta(self) -> Delta:
        delta, self.delta = self.delta, Delta(self.delta.index)
        return delta

    def _show(self, pieces: list[Piece]) -> None:
        self.delta.pieces += pieces
        self._has_called |= any(piece.kind == "call" for piece in pieces)
        while self._held and self._held[0].offset < len(self.prompt.echo) + self._stream.settled:
            logprob = self._held.popleft()
            self.delta.logprobs += [logprob] * (self._stream.part == "text")
