"""The parts of a reply, as literal texts with a few slots in them."""

import json
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from kvpass.text.syntax.markers import MARKER, Markers

# Slots: a tool's name, a call's id, its number, and a few words of a header that say nothing.
NAME, ID, INDEX, FILLER = SLOTS = "\udff0", "\udff1", "\udff2", "\udff3"
TAG = re.compile(rf"{MARKER.pattern}|<[^<>\s\ud800-\udfff]+>|\[/?[A-Z_]{{3,}}\]")
IN_BLOCKS = "content"


class ThoughtSyntax(NamedTuple):
    """opening THOUGHT closing"""

    opening: str
    closing: str
    # Of a message, in which the template takes one back. IN_BLOCKS as a part of the content, None spelt out.
    field: str | None


class ValueForm(NamedTuple):
    """KEY before VALUE after"""

    before: str
    after: str


class Pairs(NamedTuple):
    """Arguments that are no JSON object: pair separator pair done"""

    string: ValueForm
    other: ValueForm
    separator: str
    done: str
    empty: str  # in the place of a head's `first` and all that, if there are no arguments
    has_escapes: bool  # in strings, with a backslash
    nests_json: bool  # lists and objects are JSON

    @property
    def shows_types(self) -> bool:
        """If not, only the schema can tell 2001 from "2001"."""
        return self.string != self.other

    @property
    def own_quote(self) -> str | None:
        """If strings, nested ones too, stand between two of one tag."""
        quote = self.string.after.removesuffix(self.other.after)
        return quote if TAG.fullmatch(quote) and self.string.before.endswith(quote) else None


class Head(NamedTuple):
    opening: str  # before the first call alone
    name: str  # from the first slot to the last
    first: str  # up to the JSON, or to the first key


class CallSyntax(NamedTuple):
    """opening name first ARGUMENTS between name first ARGUMENTS closing"""

    heads: tuple[Head, ...]  # the first is the template's
    between: str | None  # None if the template takes one call at a time
    closing: str
    gap: str | None = None  # between a text and the opening, if the template writes both
    pairs: Pairs | None = None  # None with JSON
    spacing: Literal["usual", "compact", "free"] = "usual"  # of JSON

    @property
    def tag(self) -> str:
        """What shows in a free text that a call begins. Bare JSON has none."""
        opening = self.heads[0].opening.strip()
        found = TAG.match(opening) or MARKER.search(opening)
        return opening[: found.end()] if found else re.split(r"[\[{]", opening)[0].rstrip()


class Syntax(NamedTuple):
    """[thought] [text_opening TEXT text_closing] [calls]"""

    markers: Markers
    thought: ThoughtSyntax | None
    text_opening: str
    text_closing: str
    calls: CallSyntax
    space: str = ""  # what the template puts before a text that has no opening

    @property
    def aside(self) -> str:
        """With channels: the opening of a text on that of the calls, which ends as a thought does."""
        if len(self.calls.heads) < 2 or self.thought is None:
            return ""
        own, reordered = self.calls.heads
        return reordered.opening.removesuffix(own.opening) + reordered.first.removeprefix(FILLER)


class Call(NamedTuple):
    name: str
    arguments: str  # as JSON


# For models whose template shows no syntax. Many have seen this one.
PROMPTED = CallSyntax(
    (Head('<tool_call>\n{"name": "', NAME, '", "arguments": '),),
    '}\n</tool_call>\n<tool_call>\n{"name": "',
    "}\n</tool_call>",
    gap="",
)


def as_prompted(calls: Sequence[Call]) -> str:
    spelt = (f'{{"name": {json.dumps(name)}, "arguments": {arguments}}}' for name, arguments in calls)
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in spelt)
