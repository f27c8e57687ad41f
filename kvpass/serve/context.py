"""Whether a prompt fits. Refusing one that is far too long costs about as much as reading one that fits."""

from transformers import PreTrainedTokenizerBase

from kvpass.serve.refusal import Refusal

_WINDOW = 1 << 14  # characters
_SEAM_TOKENS = 64  # more than a cut adds to a text's tokens


class Context:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, tokens: int) -> None:
        self.tokens = tokens
        self._tokenizer = tokenizer
        self._max_characters = tokens * max(map(len, tokenizer.get_vocab()))

    def check_characters(self, count: int, param: str) -> None:
        if count > self._max_characters:
            raise self._too_long(f"The prompt has {count} characters", param)

    def check_text(self, text: str, param: str) -> None:
        """Tokenises a long one in windows, until it is sure to have too many tokens."""
        self.check_characters(len(text), param)
        count = 0
        for end in range(_WINDOW, len(text), _WINDOW):
            ids = self._tokenizer.encode(text[end - _WINDOW : end], add_special_tokens=False, verbose=False)
            if (count := count + len(ids) - _SEAM_TOKENS) > self.tokens:
                raise self._too_long(f"The prompt has more than {count} tokens", param)

    def room_after(self, prompt: list[int], wanted: int | None, param: str) -> int:
        """How many tokens the reply may have."""
        if len(prompt) + (1 if wanted is None else wanted) > self.tokens:
            more = f" and asks for {wanted} more" if wanted else ""
            raise self._too_long(f"The prompt has {len(prompt)} tokens{more}", param)
        return self.tokens - len(prompt) if wanted is None else wanted

    def _too_long(self, need: str, param: str) -> Refusal:
        limit = f"this model's maximum context length is {self.tokens} tokens here"
        return Refusal(
            f"{need}, but {limit}. Shorten it, or lower max_tokens.", param, "context_length_exceeded"
        )
