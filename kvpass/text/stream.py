"""From tokens that come one by one to text that may be shown: no half character, no part of a stop string."""

import copy
from collections.abc import Collection, Sequence

from transformers import PreTrainedTokenizerBase

from kvpass.system.prefixes import common_length

_BROKEN = "\ufffd"  # what a tokenizer makes of half a character
_LONGEST_CONTEXT = 8
_MAX_BROKEN = 32  # tokens in a row that end no character


class StopBuffer:
    """Lets text through up to the first stop string, and waits with what may be the start of one."""

    def __init__(self, stops: Collection[str]) -> None:
        self.stops = stops
        self.held = ""  # once a stop is found, all from there on
        self.has_stopped = False

    def add(self, text: str) -> str:
        text = self.held + text
        if self.has_stopped:
            end = 0
        elif found := [text.index(stop) for stop in self.stops if stop in text]:
            end, self.has_stopped = min(found), True
        else:
            starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self.stops))
            end = next(starts, len(text))
        self.held = text[end:]
        return text[:end]

    def flush(self) -> str:
        """At the text's end."""
        if self.has_stopped:
            return ""
        rest, self.held = self.held, ""
        return rest


class Detokenizer:
    """A tokenizer's way to text, without its special tokens but for those that are `shown`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, shown: Collection[str] = ()) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.skipped = {id_: t.content for id_, t in added if t.special and t.content not in shown}

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def offsets(self, tokens: Sequence[int]) -> list[int]:
        """Where each token begins in their text."""
        with_specials = copy.copy(self)
        with_specials.skipped = {}
        stream, offsets = TextStream(with_specials), []
        for token in tokens:
            offsets.append(stream.length)
            stream.add(token)
            # Else bytes that are no text would be decoded again for every token.
            if len(offsets) % _MAX_BROKEN == 0 and offsets[-_MAX_BROKEN] == stream.length:
                stream.flush()
        return offsets

    def context_in(self, prompt: Sequence[int]) -> list[int]:
        """The last tokens that spell whole characters. After them a reply's first space is kept."""
        tail = [token for token in prompt[-_LONGEST_CONTEXT:] if token not in self.skipped]
        ends = (tail[start:] for start in reversed(range(len(tail))))
        return next((end for end in ends if _BROKEN not in self.decode(end)), [])


class TextStream:
    """`prompt` is for a reply that goes on with the prompt's own text.

    tokenizers' DecodeStream cannot stand in. It raises where a byte-fallback token is followed by a byte that
    ends no character, and never gives up the text that it holds at a reply's end.
    """

    def __init__(self, detokenizer: Detokenizer, prompt: Sequence[int] = ()) -> None:
        self._detokenizer = detokenizer
        # A token's text depends on the one before it, so the last that were decoded stay in the window.
        self._window = detokenizer.context_in(prompt)
        self._read, self._known = len(self._window), detokenizer.decode(self._window)
        self.length = 0  # in characters

    def add(self, token: int) -> str:
        if token in self._detokenizer.skipped:
            return ""
        self._window.append(token)
        text = self._detokenizer.decode(self._window)
        return "" if text.endswith(_BROKEN) else self._take(text)

    def flush(self) -> str:
        return self._take(self._detokenizer.decode(self._window))

    def _take(self, text: str) -> str:
        new = text[common_length(self._known, text) :]
        del self._window[: self._read]
        self._read, self._known = len(self._window), self._detokenizer.decode(self._window)
        self.length += len(new)
        return new
