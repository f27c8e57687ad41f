"""Encodes a chat so that only its template writes control tokens. What users wrote stays text.

Where users' text could spell a control token, or a part of one, the template is rendered again with a mark
there. The control tokens that no mark touches are the template's own.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Callable, Collection
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

from kvpass.errors import KVPassError
from kvpass.text.images import ProcessedImages

Chat = tuple[list[dict[str, Any]], list[dict[str, Any]] | None]  # messages and tools
Render = Callable[[Chat, dict[str, Any]], str]  # with the template's variables
Pieces = list[str]  # text, a control token, text, and so on

# A mark is a random number and the id of the token that follows it. Digits survive JSON, repr and upper().
_RANDOM_DIGITS, _ID_DIGITS, _NO_TOKEN = 24, 8, 10**8 - 1
# Templates look these up, so they get no mark even where a token such as <tool_calls> has them in it.
_FIELDS = frozenset(
    {"role", "content", "name", "id", "type", "function", "arguments", "tool_calls", "tool_call_id", "text"}
    | {"reasoning_content", "thinking"}
    | {"description", "parameters", "properties", "required", "items", "enum"}
)


class ControlTokens:
    """Of one tokenizer. Any thread may encode."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, tags: str = "") -> None:
        """`tags` count as the template's, though it does not write them."""
        self._tokenizer = tokenizer
        self._added: dict[int, AddedToken] = tokenizer.added_tokens_decoder
        named, templates = (
            tokenizer.init_kwargs.get("chat_control_tokens") or (),
            tokenizer.chat_template or "",
        )
        source = "\n".join(templates.values()) if isinstance(templates, dict) else templates
        self._ids = {
            token.content: id_
            for id_, token in self._added.items()
            if token.special or token.content in named or _is_markup(token.content, source + tags)
        }
        self._all_ids = set(self._ids.values())
        # A reply shows pairs such as <think> and </think>, and comes back with them. They begin no turn.
        shown = {token.content for token in self._added.values() if not token.special} - set(named)
        self._in_replies = {tag for t in shown if (end := f"{t[:1]}/{t[1:]}") in shown for tag in (t, end)}
        self._pattern = re.compile(f"({_any_of(self._ids) or '(?!)'})")
        self._longest = max(map(len, self._ids), default=1)
        self._starts = {token[:end] for token in self._ids for end in range(1, len(token))}
        self._middles = {middle for token in self._ids for middle in _without_brackets(token)}
        self._ends = {token[i:] for token in self._ids for i in range(1, _bracket(token) + 1)}

    def encode(
        self,
        render: Render,
        chat: Chat,
        variables: dict[str, Any],
        check: Callable[[str], None] = lambda text: None,
        images: ProcessedImages | None = None,
    ) -> list[int]:
        """What `render` adds to the chat is trusted. `check` may refuse the text before it is tokenised."""
        text, mark = render(chat, variables), _random_digits()
        check(text)
        marked = (
            ([self._marked_message(message, mark) for message in chat[0]], self._marked(chat[1], mark)),
            {name: self._marked(value, mark, False) for name, value in variables.items()},
        )
        pieces = self._pieces(text if marked == (chat, variables) else render(*marked), mark)
        if images:
            text = "".join(pieces := self._with_images(pieces, images))
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        # Also where the template has dropped all that was marked, as many drop earlier reasoning.
        if [id_ for id_ in ids if id_ in self._all_ids] == [self._ids[token] for token in pieces[1::2]]:
            return ids
        return self._encode_whole(pieces) if self._tokenizer.is_fast else self._encode_apart(pieces)

    def _with_images(self, pieces: Pieces, images: ProcessedImages) -> Pieces:
        """Each of the template's own placeholders becomes the tokens that its image takes."""
        if pieces[1::2].count(images.placeholder) != len(images.texts):
            raise KVPassError(
                "The model's chat template has no place for an image there. Put it in a user's message."
            )
        whole, texts = pieces[:1], iter(images.texts)
        for token, text in zip(pieces[1::2], pieces[2::2], strict=True):
            first, *rest = (
                self._pattern.split(next(texts)) if token == images.placeholder else ("", token, "")
            )
            whole[-1] += first
            whole += rest
            whole[-1] += text
        return whole

    def _marked_message(self, message: dict[str, Any], mark: str) -> dict[str, Any]:
        kept = self._in_replies if message.get("role") == "assistant" else ()
        # Some templates make the role's token by putting brackets around it.
        return {
            self._marked(key, mark): self._marked(
                value, mark, key != "role", kept if key == "content" else ()
            )
            for key, value in message.items()
        }

    def _marked(
        self, value: Any, mark: str, may_be_bracketed: bool = True, kept: Collection[str] = ()
    ) -> Any:
        """`value` is any nest of lists, dicts and texts."""
        marked = functools.partial(self._marked, mark=mark, may_be_bracketed=may_be_bracketed, kept=kept)
        if isinstance(value, dict):
            return {marked(key): marked(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(marked, value))
        if not isinstance(value, str) or value in _FIELDS or not (core := value.strip()):
            return value
        head, tail, lone = core[: self._longest], core[-self._longest :], f"{mark}{_NO_TOKEN}"
        lengths = range(1, len(head) + 1)

        def with_mark(found: re.Match[str]) -> str:
            return found[0] if found[0] in kept else f"{mark}{self._ids[found[0]]:0{_ID_DIGITS}}{found[0]}"

        text = self._pattern.sub(with_mark, core)
        # What the template puts beside it could complete a token, as in "<" + key + ">".
        if may_be_bracketed and (core in self._middles or any(head[:i] in self._ends for i in lengths)):
            text = lone + text
        if any(tail[-i:] in self._starts for i in lengths):
            text += lone
        return value if text == core else value.replace(core, text, 1)

    def _pieces(self, text: str, mark: str) -> Pieces:
        first, *rest = text.split(mark)
        pieces = [[piece] for piece in self._pattern.split(first)]
        for part in rest:
            own = self._pattern.split(part[_ID_DIGITS:])
            if own[1:] and not own[0] and f"{self._ids[own[1]]:0{_ID_DIGITS}}" == part[:_ID_DIGITS]:
                own[:3] = [own[1] + own[2]]
            pieces[-1].append(own[0])
            pieces += ([piece] for piece in own[1:])
        return list(map("".join, pieces))

    def _encode_whole(self, pieces: Pieces) -> list[int]:
        """In one text, so that words and spaces beside a control token are split as the model knows them."""
        twin, aliases, real_ids = self._twin
        text = "".join(aliases[piece] if number % 2 else piece for number, piece in enumerate(pieces))
        [encoding] = twin.encode_batch([text], add_special_tokens=False)
        ids = []
        for id_, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if id_ in real_ids:
                ids.append(real_ids[id_])
            elif id_ in self._all_ids and not (
                id_ == self._tokenizer.unk_token_id and self._added[id_].content not in text[start:end]
            ):
                # Some vocabularies merge plain text into one.
                ids += [
                    token.id for letter in self._added[id_].content for token in twin.model.tokenize(letter)
                ]
            else:
                ids.append(id_)
        return ids

    def _encode_apart(self, pieces: Pieces) -> list[int]:
        """For a tokenizer that is written in Python, which splits a text at its control tokens anyway."""
        ids = []
        for number, piece in enumerate(pieces):
            if number % 2:
                ids.append(self._ids[piece])
                continue
            own = self._tokenizer.encode(piece, add_special_tokens=False, split_special_tokens=True)
            if forged := [t for t in self._pattern.findall(piece) if self._ids[t] in own]:
                raise KVPassError(f"This model's tokenizer cannot read {forged[0]} as text. Leave it out.")
            ids += own
        return ids

    @functools.cached_property
    def _twin(self) -> tuple[Tokenizer, dict[str, str], dict[int, int]]:
        """A tokenizer that knows control tokens only by secret aliases, those, and its added ids' own."""
        backend, secret = self._tokenizer.backend_tokenizer, _random_digits()
        twin = Tokenizer(backend.model)
        twin.normalizer, twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        aliases = {token: f"<{secret}{id_}>" for token, id_ in self._ids.items()}
        added = {
            id_: AddedToken(aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
            if t.content in aliases
            else t
            for id_, t in self._added.items()
        }
        twin.add_tokens(list(added.values()))
        own = {token.content: id_ for id_, token in twin.get_added_tokens_decoder().items()}
        return twin, aliases, {own[token.content]: id_ for id_, token in added.items()}


def _is_markup(token: str, template: str) -> bool:
    """Many tokenizers leave <think> or <|user|> unmarked, and add words, spaces or HTML in the same way."""
    is_written = token in template and re.search(r"\w", token) and re.search(r"[^\w\s]", token)
    return bool(is_written or re.fullmatch(r"<([|\uff5c]).+\1>", token))


def _without_brackets(token: str) -> list[str]:
    """For "<|end|>": "|end", "|end|", "end" and "end|"."""
    starts, ends = range(1, _bracket(token) + 1), range(1, _bracket(token[::-1]) + 1)
    return [token[start:-end] for start, end in itertools.product(starts, ends)]


def _bracket(token: str) -> int:
    """How many characters come before its first letter or digit."""
    return len(token) - len(re.sub(r"^\W+", "", token))


def _any_of(words: Collection[str]) -> str:
    """A pattern for the longest that matches. It is a trie, so its time does not grow with their number."""
    by_letter = itertools.groupby(sorted(filter(None, words)), key=lambda word: word[0])
    branches = [re.escape(letter) + _any_of([word[1:] for word in group]) for letter, group in by_letter]
    if len(branches) + ("" in words) < 2:
        return "".join(branches)
    return f"(?:{'|'.join(branches)}){'?' * ('' in words)}"


def _random_digits() -> str:
    return f"{secrets.randbelow(10**_RANDOM_DIGITS):0{_RANDOM_DIGITS}}"
