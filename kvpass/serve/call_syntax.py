"""How a model spells tool calls. It is read off the chat template, by having that write some."""

import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Messages = list[dict[str, Any]]


class Call(NamedTuple):
    name: str
    arguments: str  # as JSON


class CallSyntax(NamedTuple):
    """opening NAME middle ARGUMENTS between NAME middle ARGUMENTS closing"""

    opening: str
    middle: str
    between: str | None  # None if the template takes one call at a time
    closing: str

    def write(self, calls: Sequence[Call]) -> str:
        spelt = (name + self.middle + arguments for name, arguments in calls)
        return self.opening + (self.between or "").join(spelt) + self.closing

    def read(self, text: str) -> list[Call]:
        """Of a text that the grammar has allowed. If it was cut short, so are the last call's arguments."""
        calls, lead, decoder = [], self.opening, json.JSONDecoder()
        while lead is not None and (
            head := re.match(rf"{re.escape(lead)}([\w.-]+?){re.escape(self.middle)}", text)
        ):
            text = text[head.end() :]
            try:
                end = decoder.raw_decode(text)[1]
            except (ValueError, RecursionError):
                end = len(text)
            calls.append(Call(head[1], text[:end]))
            text, lead = text[end:], self.between  # type: ignore[assignment]
        return calls


# For models whose template knows no tools, or spells arguments other than as JSON. Many have seen this one.
PROMPTED = CallSyntax(
    '<tool_call>\n{"name": "',
    '", "arguments": ',
    '}\n</tool_call>\n<tool_call>\n{"name": "',
    "}\n</tool_call>",
)

_NAMES, _ARGUMENTS, _TEXT = ("probe_one", "probe_two"), {"probe_key": "probe_value"}, "Ω"
_SPELT_ARGUMENTS = r'\{\s*"probe_key":\s*"probe_value"\s*\}'


def syntax_of(
    render: Callable[[Messages, list[dict[str, Any]]], str | None], ends: Sequence[str]
) -> CallSyntax | None:
    """`render` gives None where the template refuses. `ends` are the texts of the model's end tokens."""
    parameters = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
    functions = [{"name": name, "description": "A probe.", "parameters": parameters} for name in _NAMES]
    tools = [{"type": "function", "function": function} for function in functions]

    def reply(**message: Any) -> str | None:
        return render([{"role": "user", "content": "Hello"}, {"role": "assistant", **message}], tools)

    if (plain := reply(content=_TEXT)) is None or _NAMES[1] not in plain or _TEXT not in plain:
        return None
    head, _, tail = plain.rpartition(_TEXT)
    for count in (2, 1):
        calls = [
            {"id": f"probe000{i}", "type": "function", "function": {"name": name, "arguments": _ARGUMENTS}}
            for i, name in enumerate(_NAMES[:count])
        ]
        text = reply(content="", tool_calls=calls) or ""
        text = text[len(os.path.commonprefix([head, text])) :].removesuffix(tail)
        for end in ends:
            text = text.partition(end)[0]
        pattern = "".join(f"(.*?){name}(.+?){_SPELT_ARGUMENTS}" for name in _NAMES[:count]) + "(.*)"
        if (found := re.fullmatch(pattern, text, re.DOTALL)) and found[1].strip():
            parts = found.groups()
            if count == 1 or parts[1] == parts[3]:
                return CallSyntax(
                    parts[0].lstrip(), parts[1], parts[2] if count == 2 else None, parts[-1].rstrip()
                )
    return None
