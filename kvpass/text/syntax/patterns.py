"""A syntax as regular expressions, for one request's tools.

They match in part, as a reply comes in pieces. So no alternative may be the beginning of another.
"""

import functools
from collections.abc import Collection
from typing import TypeAlias

import regex

from kvpass.text.syntax.forms import FILLER, ID, INDEX, NAME, CallSyntax, Head, Pairs, Syntax, ValueForm

Pattern: TypeAlias = regex.Pattern[str]
_NEVER = "\udfff"  # what ends with it is held back for good
_HEX = "[0-9a-fA-F]"
_ESCAPE = rf"\\u[dD][89abAB]{_HEX}{{2}}\\u{_HEX}{{4}}|\\u(?![dD][89abAB]){_HEX}{{4}}|\\x{_HEX}{{2}}|\\[^ux]"


@functools.lru_cache(256)
def compiled(pattern: str) -> Pattern:
    return regex.compile(pattern, regex.DOTALL, cache_pattern=False)


class Patterns:
    """Without names, nothing is a call. A reply that `is_json` calls at its start or not at all."""

    def __init__(self, syntax: Syntax, names: Collection[str], is_json: bool = False) -> None:
        thought, calls = syntax.thought, syntax.calls
        self._names = "|".join(map(regex.escape, names))
        if thought:
            opening, closing = (regex.escape(part.strip()) for part in thought[:2])
            self.thought_opening = compiled(rf"\s*(?:(?P<opening>{opening})|(?P<more>{closing}))")
            self.thought_closing = compiled(f"(?P<more>{_after_space(thought.closing.rstrip())})")
        heads = [self._literal(head.opening.lstrip()) + self._head(calls, head) for head in calls.heads]
        at_start = [rf"\s*{head}" for head in heads if names]
        at_start += (
            rf"\s*{regex.escape(own.lstrip())}" for own in (syntax.text_opening, syntax.aside) if own
        )
        in_text = [regex.escape(syntax.text_closing) + _NEVER]
        in_text += [self.thought_closing.pattern] * bool(syntax.aside) if thought else []
        if names and not is_json and (gap := _gap(syntax)) is not None:
            in_text += [gap + head for head in heads]
        self.answer, self.text_end = (compiled("|".join(own) or _NEVER) for own in (at_start, in_text))
        between = _NEVER if calls.between is None else self._literal(calls.between)
        self.next_call = compiled(between + self._head(calls, calls.heads[0]))
        quote = calls.pairs and calls.pairs.own_quote
        quotes = regex.escape(quote) if quote else "[\"']" if calls.pairs else '"'
        self.structure = compiled(rf"[\[\]{{}}]|{quotes}")
        if pairs := calls.pairs:
            forms = {"string": pairs.string.before, "other": pairs.other.before}
            self.key_end = compiled(
                self._one_of(forms) if pairs.shows_types else regex.escape(forms["other"])
            )
            escape = f"(?P<escape>{_ESCAPE})|" * pairs.has_escapes
            self.string_end = compiled(escape + self._value_end(pairs, pairs.string))
            self.other_end = compiled(self._value_end(pairs, pairs.other))

    def _head(self, calls: CallSyntax, head: Head) -> str:
        ways = {"first": head.first} | ({"empty": calls.pairs.empty} if calls.pairs else {})
        # Else the JSON's bracket shows where the name ends.
        return self._literal(head.name) + self._one_of(ways) + (r"(?=\{)" if not calls.pairs else "")

    def _value_end(self, pairs: Pairs, form: ValueForm) -> str:
        return _after_space(form.after, "\n") + self._one_of({"next": pairs.separator, "done": pairs.done})

    def _one_of(self, texts: dict[str, str]) -> str:
        def pattern(text: str) -> str:
            longer = [other for other in texts.values() if other.startswith(text) and other != text]
            return self._literal(text) + "".join(f"(?=[^{regex.escape(own[len(text)])}])" for own in longer)

        return f"(?:{'|'.join(f'(?P<{name}>{pattern(text)})' for name, text in texts.items())})"

    def _literal(self, text: str) -> str:
        slots = {NAME: f"(?P<name>{self._names})", ID: r"[\w-]{1,64}", INDEX: "[0-9]{1,4}"}
        slots[FILLER] = r"(?: [^{]{0,64}?)??"
        return "".join(slots.get(letter) or regex.escape(letter) for letter in text)


def _after_space(text: str, spaces: str | None = None) -> str:
    """The white space that it begins with is the template's, and may be missing."""
    core = text.lstrip(spaces)
    return "".join(f"{regex.escape(space)}?" for space in text[: len(text) - len(core)]) + regex.escape(core)


def _gap(syntax: Syntax) -> str | None:
    """None if no call follows a text."""
    calls, opening = syntax.calls, syntax.calls.heads[0].opening
    gap = (calls.gap or "") + opening.removesuffix(opening.lstrip())
    return _after_space(gap) if gap.strip() or (opening.strip() and not syntax.text_opening) else None
