"""In a syntax, one character stands for each of the model's own tokens, such as <think>.

Those are lone surrogates, which no decoded text has. So a text that only spells such a token is none.
"""

import re
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from kvpass.text.stream import Detokenizer, TextStream

MARKER = re.compile("[\ud800-\udbff]")
_FIRST, _MOST = 0xD800, 1024


class Markers:
    """It gives a token its character when it first meets it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        # As llguidance has it, whose grammars match these by their ids alone.
        self._tokens = {
            token.content: (id_, token.special)
            for id_, token in tokenizer.added_tokens_decoder.items()
            if token.content and (token.special or re.fullmatch("<.*>", token.content))
        }
        longest_first = sorted(self._tokens, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.by_id: dict[int, str] = {}
        self._texts: dict[int, str] = {}  # by a character's code
        self._in_answers: dict[int, str] = {}
        self.detokenizer, self._with_specials = Detokenizer(tokenizer), Detokenizer(tokenizer, self._tokens)

    def marked(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._marker(found[0]), text)

    def _marker(self, text: str) -> str:
        if (id_ := self._tokens[text][0]) not in self.by_id and len(self.by_id) < _MOST:
            self._texts[code := _FIRST + len(self.by_id)] = text
            self.by_id[id_], self._in_answers[code] = chr(code), "" if self._tokens[text][1] else text
        return self.by_id.get(id_, text)

    def keep_only(self, text: str) -> None:
        """Those that this has. No more can be added."""
        self.by_id = {id_: marker for id_, marker in self.by_id.items() if marker in text}
        shown = [self._texts[ord(marker)] for marker in self.by_id.values()]
        self.detokenizer = Detokenizer(self._tokenizer, shown)

    def id_of(self, marker: str) -> int:
        return self._tokens[self._texts[ord(marker)]][0]

    def spelt(self, text: str) -> str:
        return text.translate(self._texts)

    def shown(self, text: str) -> str:
        """As an answer has them: without the special ones."""
        return text.translate(self._in_answers)

    def add(self, stream: TextStream, token: int) -> str:
        """The new text of a stream that has our detokenizer."""
        text = stream.add(token)
        marker = self.by_id.get(token)
        return text.removesuffix(self.spelt(marker)) + marker if marker else text

    def text_of(self, tokens: Sequence[int]) -> str:
        """With all of them."""
        stream = TextStream(self._with_specials)
        return "".join(self.add(stream, token) for token in tokens) + stream.flush()
