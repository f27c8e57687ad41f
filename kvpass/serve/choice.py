"""One reply while it is written: its tokens, its text and its tool calls."""

import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from kvpass.errors import OutOfRoom
from kvpass.runtime.batching.batcher import Job
from kvpass.serve.call_syntax import Call, CallSyntax
from kvpass.serve.logprobs import Chance, chances_of
from kvpass.serve.sampler import Sampler
from kvpass.text.stream import Holdback, Spelling, TextStream


@dataclass
class Piece:
    """What a choice has to say since its last one."""

    index: int
    text: str = ""
    chances: list[Chance] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    finish_reason: str | None = None
    error: Exception | None = None


@dataclass(frozen=True, kw_only=True)
class Manner:
    """What all choices of a request have in common."""

    client: bytes
    spelling: Spelling
    stops: Collection[str]
    end_tokens: Collection[int]
    streams: bool
    rivals: int | None  # for each token's logprob; None without logprobs
    continues_prompt: bool = False
    syntax: CallSyntax | None = None  # if it may call tools
    triggers: Collection[str] = ()  # one of which begins its calls
    is_json: bool = False  # then it calls at its start or not at all


class Prompt(NamedTuple):
    tokens: list[int]
    most_tokens: int  # new ones
    echo: str | None = None
    offsets: Sequence[int] = ()  # where each token begins in the echo, if it is scored


class Choice(Job):
    def __init__(self, index: int, given: Prompt, salt: str | None, sampler: Sampler, manner: Manner) -> None:
        prompt, most_tokens, self._echo_text, self._offsets = given
        super().__init__(prompt, most_tokens, salt, bool(self._offsets), manner.client)
        self.deliver: Callable[[Piece], None] = lambda piece: None
        self.new_tokens = 0
        self.first_token_at: float | None = None
        self._sampler, self._manner = sampler, manner
        self._text = TextStream(manner.spelling, manner.stops, prompt if manner.continues_prompt else ())
        self._calling = Holdback(manner.triggers)
        self._piece = Piece(index)
        self._said = 0  # characters of the reply
        self._echoed = len(given.echo or "")
        self._unsaid: deque[Chance] = deque()  # their text is held back
        self._of_prompt = [Chance(prompt[0], None, {})]
        self._reason = "length"

    def score(self, start: int, logits: Tensor) -> None:
        tokens = self.prompt[start + 1 : start + 1 + len(logits)]
        chances = enumerate(chances_of(logits, tokens, self._manner.rivals or 0), start + 1)
        self._of_prompt[start + 1 :] = (chance._replace(offset=self._offsets[i]) for i, chance in chances)

    def is_ready(self) -> bool:
        return self._sampler.is_ready()

    def choose(self, logits: Tensor) -> int | None:
        manner, logits = self._manner, logits.detach().float().cpu()
        if self.first_token_at is None:
            self.first_token_at = time.perf_counter()
            self._piece.text = self._echo_text or ""
            self._piece.chances += self._of_prompt if self.scores_prompt else ()
        if self.new_tokens == self.most_tokens:
            return None
        token = self._sampler.choose(logits)
        self.new_tokens += 1
        # Harnesses that score a prompt take the last entry for the new token's, whichever that is.
        if manner.rivals is not None and (manner.continues_prompt or token not in manner.end_tokens):
            [chance] = chances_of(logits[None], [token], manner.rivals)
            self._unsaid.append(chance._replace(offset=self._echoed + self._text.length))
        if token not in manner.end_tokens:
            self._say(self._calling.add(self._text.add(token)))
        if token in manner.end_tokens or self._text.has_stopped or self._sampler.is_complete:
            self._reason = "stop"
            return None
        if manner.streams and self._piece.text:
            self._send()
        return token if self.new_tokens < self.most_tokens else None

    def end(self, error: Exception | None) -> None:
        # A reply that outgrows all of the cache ends as one that has reached the context's end.
        self._piece.error = None if isinstance(error, OutOfRoom) and self.new_tokens else error
        self._sampler.close()
        try:
            self._finish()
        except Exception as failure:
            self._piece.error = failure
        self._send()

    def _finish(self) -> None:
        self._say(self._calling.add(self._text.flush()) + self._calling.flush())
        piece, syntax = self._piece, self._manner.syntax
        piece.calls = syntax.read(self._calling.held) if syntax else []
        # A call that was cut short before its arguments is no call, and no text either.
        if not piece.calls and self._reason == "stop":
            self._say(self._calling.held)
        if not (self._text.has_stopped or self._calling.has_found):
            piece.chances += self._unsaid
        is_whole = self._reason == "stop" and not self._text.has_stopped
        piece.finish_reason = "tool_calls" if piece.calls and is_whole else self._reason

    def _say(self, text: str) -> None:
        self._piece.text += text
        self._said += len(text)
        if text and self._manner.is_json:
            self._calling.marks = ()
        while self._unsaid and self._unsaid[0].offset < self._echoed + self._said:
            self._piece.chances.append(self._unsaid.popleft())

    def _send(self) -> None:
        piece, self._piece = self._piece, Piece(self._piece.index)
        self.deliver(piece)
