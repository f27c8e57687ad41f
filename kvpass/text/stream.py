"""From tokens that come one by one to text that may be shown: no half character, no part of a stop string."""

import copy
import os
from collections.abc import Collection, Sequence

from transformers import PreTrainedTokenizerBase

_BROKEN = "\ufffd"  # what a tokenizer makes of half a character
_LONGEST_CONTEXT = 8
_MOST_BROKEN = 32  # tokens in a row that end no character


class Holdback:
    """Lets text through up to the first of some marks, and waits with what may be the start of one."""

    def __init__(self, marks: Collection[str]) -> None:
        self.marks = marks
        self.held = ""  # once a mark is found, all from there on
        self.has_found = False

    def add(self, text: str) -> str:
        text = self.held + text
        if self.has_found:
            end = 0
        elif found := [text.index(mark) for mark in self.marks if mark in text]:
            end, self.has_found = min(found), True
        else:
            starts = (i for i in range(len(text)) if any(mark.startswith(text[i:]) for mark in self.marks))
            end = next(starts, len(text))
        self.held = text[end:]
        return text[:end]

    def flush(self) -> str:
        """At the text's end."""
        if self.has_found:
            return ""
        rest, self.held = self.held, ""
        return rest


class Spelling:
    """A tokenizer's way to text, without its special tokens but for those that `shown` contains."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, shown: str = "") -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self.hidden = {id_: t.content for id_, t in added if t.special and t.content not in shown}

    def of(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def with_specials(self) -> "Spelling":
        twin = copy.copy(self)
        twin.hidden = {}
        return twin

    def offsets(self, tokens: Sequence[int]) -> list[int]:
        """Where each token begins in their text."""
        stream, offsets = TextStream(self.with_specials()), []
        for token in tokens:
            offsets.append(stream.length)
            stream.add(token)
            # Else bytes that are no text would be spelt again for every token.
            if len(offsets) % _MOST_BROKEN == 0 and offsets[-_MOST_BROKEN] == stream.length:
                stream.flush()
        return offsets

    def context_in(self, prompt: Sequence[int]) -> list[int]:
        """The last tokens that spell whole characters. After them a reply's first space is kept."""
        tail = [token for token in prompt[-_LONGEST_CONTEXT:] if token not in self.hidden]
        ends = (tail[start:] for start in reversed(range(len(tail))))
        return next((end for end in ends if _BROKEN not in self.of(end)), [])


class TextStream:
    """`prompt` is for a reply that goes on with the prompt's own text."""

    def __init__(self, spelling: Spelling, stops: Collection[str] = (), prompt: Sequence[int] = ()) -> None:
        self._spelling = spelling
        self._stops = Holdback(stops)
        # A token's text depends on the one before it, so the last that were spelt stay in the window.
        self._window = spelling.context_in(prompt)
        self._spelt, self._known = len(self._window), spelling.of(self._window)
        self.length = 0  # in characters, with those that are held back

    @property
    def has_stopped(self) -> bool:
        return self._stops.has_found

    def add(self, token: int) -> str:
        if (special := self._spelling.hidden.get(token)) is not None:
            return self._stops.add(special) if special in self._stops.marks else ""
        self._window.append(token)
        text = self._spelling.of(self._window)
        return "" if text.endswith(_BROKEN) else self._take(text)

    def flush(self) -> str:
        return self._take(self._spelling.of(self._window)) + self._stops.flush()

    def _take(self, text: str) -> str:
        new = text[len(os.path.commonprefix([self._known, text])) :]
        del self._window[: self._spelt]
        self._spelt, self._known = len(self._window), self._spelling.of(self._window)
        self.length += len(new)
        return self._stops.add(new)
