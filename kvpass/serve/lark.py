"""Writes the rules of one of llguidance's grammars."""

import itertools
import json
import re
from collections.abc import Collection
from typing import Any

from kvpass.text.syntax.forms import FILLER, ID, INDEX, SLOTS
from kvpass.text.syntax.markers import MARKER, Markers

ANY = r"/(.|\n)*/"
_PARTS = re.compile(f"({MARKER.pattern}|[{''.join(SLOTS)}])")
_SPACING: dict[str, dict[str, Any]] = {
    # Small models that may write any white space can go on doing so for good.
    "usual": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
    "compact": {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"},
    "free": {"whitespace_flexible": True},
}


class Lark:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, markers: Markers, specials: Collection[int]) -> None:
        """No text of a grammar matches the `specials`. They are without the end tokens."""
        self._markers, self._specials = markers, specials
        self._rules, self._numbers = [f"TEXT: {ANY}"], itertools.count()
        self.schemas: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def name(self) -> str:
        return f"r{next(self._numbers)}"

    def add(self, *rules: str) -> None:
        self._rules += rules

    def rule(self, expression: str, attribute: str = "") -> str:
        self.add(f"{(name := self.name())}{attribute}: {expression}")
        return name

    def terminal(self, expression: str) -> str:
        self.add(f"{(name := self.name().upper())}: {expression}")
        return name

    def json(self, schema: dict[str, Any], is_lenient: bool = False, spacing: str = "usual") -> str:
        """If lenient, keywords that no grammar can follow are passed over."""
        style = _SPACING[spacing] | {"lenient": is_lenient, "coerce_one_of": is_lenient}
        style["json_allow_general_unicode_escapes"] = True  # else a model's \u00e3 would be bent to \u0003
        self.schemas.append(f"%json {json.dumps(schema | {'x-guidance': style})}")
        return self.rule(self.schemas[-1])

    def literal(self, text: str) -> str:
        return " ".join(map(self._part, filter(None, _PARTS.split(text)))) or '""'

    def _part(self, part: str) -> str:
        if MARKER.match(part):
            return f"<[{self._markers.id_of(part)}]>"
        if part == FILLER:
            return f'(" " {self._any_special("")}? /[a-z]{{1,16}}/)?'
        return {ID: "/[A-Za-z0-9_-]{1,40}/", INDEX: "/[0-9]{1,4}/"}.get(part) or json.dumps(
            part, ensure_ascii=False
        )

    def text(self, end: str) -> str:
        """Any text, with any tokens but the first that `end` has."""
        first = found[0] if (found := MARKER.search(end)) else ""
        return f"(TEXT {self._any_special(first)})*"

    def text_up_to(self, end: str) -> str:
        """Any plain text, up to the first `end` and with that."""
        plain, *rest = _PARTS.split(end, maxsplit=1)
        if rest and MARKER.match(rest[0]):
            lead = self.terminal(f"TEXT {self.literal(plain)}") if plain else "TEXT"
            return f"{lead} {self.literal(''.join(rest))}"
        return f"{self.rule(f'TEXT {self.literal(plain)}', '[lazy]')} {self.literal(''.join(rest))}"

    def _any_special(self, markers: str) -> str:
        """But for these."""
        ids = sorted(set(self._specials) - set(map(self._markers.id_of, markers)))
        runs = ([*run] for _, run in itertools.groupby(enumerate(ids), lambda pair: pair[1] - pair[0]))
        return f"<[{','.join(f'{run[0][1]}-{run[-1][1]}' for run in runs)}]>" if ids else '"\\u0000"'
