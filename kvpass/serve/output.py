"""From a choice's tokens to its deltas: text, logprobs and tool calls."""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from kvpass.serve.call_syntax import Call, CallSyntax
from kvpass.serve.logprobs import TokenLogprob, logprobs_of
from kvpass.text.stream import Detokenizer, StopBuffer, TextStream


@dataclass
class Delta:
    """What a choice has to say since its last one."""

    index: int
    text: str = ""
    logprobs: list[TokenLogprob] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    finish_reason: str | None = None
    error: Exception | None = None


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """What all choices of a request have in common."""

    detokenizer: Detokenizer
    stops: Collection[str]
    end_tokens: Collection[int]
    streams: bool
    top_logprobs: int | None  # None without logprobs
    continues_prompt: bool
    syntax: CallSyntax | None  # if it may call tools
    triggers: Collection[str]  # one of which begins its calls
    is_json: bool  # then it calls at its start or not at all


class Prompt(NamedTuple):
    tokens: list[int]
    max_tokens: int  # new ones
    echo: str = ""
    offsets: Sequence[int] = ()  # where each token begins in the echo, if it is scored


class OutputProcessor:
    """Fills `delta`. A logprob waits for as long as its token's text is held back."""

    def __init__(self, index: int, prompt: Prompt, options: OutputOptions) -> None:
        self.options, self.prompt = options, prompt
        self.delta = Delta(
            index, prompt.echo, [TokenLogprob(prompt.tokens[0], None, {})] if prompt.offsets else []
        )
        context = prompt.tokens if options.continues_prompt else ()
        self._text = TextStream(options.detokenizer, options.stops, context)
        self._calls = StopBuffer(options.triggers)
        self._shown = len(prompt.echo)  # characters
        self._held: deque[TokenLogprob] = deque()

    def add_prompt_logprobs(self, start: int, logits: Tensor) -> None:
        after = slice(start + 1, start + 1 + len(logits))
        tokens, offsets = self.prompt.tokens[after], self.prompt.offsets[after]
        self.delta.logprobs[start + 1 :] = logprobs_of(
            logits, tokens, offsets, self.options.top_logprobs or 0
        )

    def add_logprob(self, token: int, logits: Tensor) -> None:
        """Before the token's text."""
        options, offset = self.options, len(self.prompt.echo) + self._text.length
        # Harnesses that score a prompt take the last entry for the new token's, whichever that is.
        if options.top_logprobs is not None and (options.continues_prompt or token not in options.end_tokens):
            self._held += logprobs_of(logits[None], [token], [offset], options.top_logprobs)

    def add_text(self, token: int) -> bool:
        """Returns whether the text has reached a stop string."""
        self._show(self._calls.add(self._text.add(token)))
        return self._text.has_stopped

    def finish(self, reason: str) -> None:
        self._show(self._calls.add(self._text.flush()) + self._calls.flush())
        delta, syntax = self.delta, self.options.syntax
        delta.calls = syntax.read(self._calls.held) if syntax else []
        # A call that was cut short before its arguments is no call, and no text either.
        if not delta.calls and reason == "stop":
            self._show(self._calls.held)
        if not (self._text.has_stopped or self._calls.has_stopped):
            delta.logprobs += self._held
        is_whole = reason == "stop" and not self._text.has_stopped
        delta.finish_reason = "tool_calls" if delta.calls and is_whole else reason

    def take_delta(self) -> Delta:
        delta, self.delta = self.delta, Delta(self.delta.index)
        return delta

    def _show(self, text: str) -> None:
        self.delta.text += text
        self._shown += len(text)
        if text and self.options.is_json:
            self._calls.stops = ()
        while self._held and self._held[0].offset < self._shown:
            self.delta.logprobs.append(self._held.popleft())
