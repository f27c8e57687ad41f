"""The grammar of one call's arguments. They may come in any order, and each at most once."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from kvpass.serve.bodies import Function
from kvpass.serve.lark import Lark
from kvpass.text.syntax.forms import CallSyntax, Pairs
from kvpass.text.syntax.values import Schema, choices_of, options_of, properties_of, resolved, types_of

_DEFINITIONS = "$defs", "definitions"
# Any other keyword may tie the arguments to each other.
_PLAIN = {*_DEFINITIONS, "type", "properties", "required", "additionalProperties", "title", "description"}
_PLAIN |= {"$schema", "$id", "$comment", "examples", "default"}
_MOST_KEYS = 64  # a rule's parameter has a bit for each
_MOST_COPIED = 1 << 18  # characters of definitions, of which each argument that refers to one gets a copy
_KEY = "/[A-Za-z_][A-Za-z0-9_-]{0,63}/"
_SCALARS = {"boolean": '"true" | "false" | "True" | "False"', "null": '"null" | "None"'}
_NUMBER = r"/-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?([eE][+-]?[0-9]{1,2})?/"


def parameters_of(function: Function) -> Schema:
    """A function that names no parameter gets none, rather than any."""
    given = {name: value for name, value in (function.parameters or {}).items() if value not in ({}, [])}
    if given.keys() <= {"type", "title", "description"}:
        return {"type": "object", "additionalProperties": False}
    return {"type": "object"} | (function.parameters or {})


class ArgumentRules:
    def __init__(self, lark: Lark, syntax: CallSyntax, function: Function) -> None:
        self._lark, self._syntax, self._is_lenient = lark, syntax, not function.strict
        self._root = root = parameters_of(function)
        self._properties, own = properties_of(root), resolved(root, root)
        required = own.get("required") if isinstance(own.get("required"), list) else []
        self._required = [key for key in self._properties if key in required]  # type: ignore[operator]
        self._takes_others = own.get("additionalProperties", not self._properties) is not False
        self._definitions = {name: root[name] for name in _DEFINITIONS if name in root}
        references = re.findall(r'"\$ref": "([^"]*)"', json.dumps(root))
        copied = len(json.dumps(self._definitions)) * min(len(references), len(self._properties))
        self._has_own_schemas = copied <= _MOST_COPIED and all(
            path.startswith(("#/$defs/", "#/definitions/")) for path in references
        )
        self._is_plain = root.keys() <= _PLAIN and len(self._required) == len(required)  # type: ignore[arg-type]

    def after(self, head: str, first: str) -> str:
        """With the call's head, which has no more slots for its name."""
        lark, pairs = self._lark, self._syntax.pairs
        if pairs is None:
            return f"{lark.literal(head + first)} {self._object()}"
        ways = [] if self._required else [lark.literal(head + pairs.empty)]
        if self._properties or self._takes_others:
            members = self._members(self._pair, lark.literal(pairs.separator), lark.literal(pairs.done))
            ways.append(f"{lark.literal(head + first)} {members}")
        return f"({' | '.join(ways)})"

    def _object(self) -> str:
        lark, spacing = self._lark, self._syntax.spacing
        is_apart = self._is_plain and self._has_own_schemas and 0 < len(self._properties) <= _MOST_KEYS
        if not is_apart or self._takes_others:
            return lark.json(self._root, self._is_lenient, spacing)
        space = r"/\s{1,64}/?" if spacing == "free" else ""
        gap = {"usual": '" "', "compact": '" "?', "free": space}[spacing]

        def member(key: str | None, schema: Any) -> str:
            return f"{lark.literal(json.dumps(key, ensure_ascii=False) + ':')} {gap} {self._json(schema)}"

        members = self._members(member, f'"," {gap}', f'{space} "}}"')
        return f'"{{" ({space} {members}{"" if self._required else f" | {lark.literal(chr(125))}"})'

    def _members(self, member: Callable[[str | None, Any], str], separator: str, done: str) -> str:
        """At least one. A bit is set for each that has come, and those that are required have the lowest."""
        lark, keys = self._lark, list(dict.fromkeys([*self._required, *self._properties]))
        more, rest, counted = lark.name(), lark.name(), min(len(keys), _MOST_KEYS)
        rules = [lark.rule(member(key, self._properties[key])) for key in keys]
        ways = [f"{rule} {rest}::set_bit({i}) %if bit_clear({i})" for i, rule in enumerate(rules[:counted])]
        others = [*rules[counted:], *([lark.rule(member(None, {}))] if self._takes_others else ())]
        ways += (f"{rule} {rest}::_" for rule in others)
        has_room = "" if others else f" %if not(is_ones([0:{counted}]))"
        has_all = f" %if is_ones([0:{min(counted, len(self._required))}])" if self._required else ""
        lark.add(f"{more}::_ : {' | '.join(ways)}")
        lark.add(f"{rest}::_ : {lark.rule(separator)} {more}::_{has_room} | {lark.rule(done)}{has_all}")
        return f"{more}::0x0"

    def _pair(self, key: str | None, schema: Any) -> str:
        lark, pairs, types = self._lark, self._syntax.pairs, types_of(schema, self._root)
        assert pairs is not None
        name, ways = _KEY if key is None else lark.literal(key), []
        if "string" in types:
            ways.append(f"{lark.literal(pairs.string.before)} {self._string(pairs, schema)}")
        # Without quotes, any string has all other values in it.
        if types != {"string"} and (pairs.shows_types or "string" not in types):
            values = " | ".join(self._others(pairs, schema, types))
            ways.append(f"{lark.literal(pairs.other.before)} ({values}) {lark.literal(pairs.other.after)}")
        return f"{name} ({' | '.join(ways)})"

    def _string(self, pairs: Pairs, schema: Any) -> str:
        """With what comes after it."""
        lark, after = self._lark, pairs.string.after
        listed = [choices_of(option) for option in options_of(schema, self._root)]
        choices = [choice for own in listed for choice in own or [None]]
        if all(isinstance(own, str) and re.fullmatch(r"[^\\'\"\n]*", own) for own in choices):
            return f"({' | '.join(lark.literal(f'{own}{after}') for own in choices)})"
        if pairs.has_escapes:
            escape = r"\\([^ux]|x[0-9a-fA-F]{2}|u([0-9a-cA-Ce-fE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}))"
            pair = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
            return f"/([^{after[0]}\\\\]|{escape}|{pair})*{after[0]}/ {lark.literal(after[1:])}"
        if after in ("'", '"'):  # it ends a string only before what may follow one
            return (
                f"/([^{after}]|{after}+[^{after}{re.escape(pairs.separator[0] + pairs.done[0])}])*{after}+/"
            )
        return lark.text_up_to(after.lstrip("\n"))

    def _others(self, pairs: Pairs, schema: Any, types: frozenset[str]) -> Iterator[str]:
        yield from (spellings for kind, spellings in _SCALARS.items() if kind in types)
        nested = types & {"array", "object"}
        as_json = sorted(types & {"integer", "number"} | (nested if pairs.nests_json else set()))
        if as_json and types.issubset(as_json):
            yield self._json(schema)
        elif as_json:
            yield self._json(
                {"allOf": [schema, {"type": as_json}]} if isinstance(schema, dict) else {"type": as_json}
            )
        if nested and not pairs.nests_json:
            yield from (own for kind, own in self._any_nested(pairs).items() if kind in nested)

    def _any_nested(self, pairs: Pairs) -> dict[str, str]:
        """A list and an object in Python's spelling, or with the syntax's own quote."""
        lark, value = self._lark, self._lark.name()
        if quote := pairs.own_quote:
            string = lark.rule(f"{lark.literal(quote)} {lark.text_up_to(quote)}")
        else:
            string = lark.rule(r"""/"([^"\\\n]|\\.)*"/ | /'([^'\\\n]|\\.)*'/""")
        key = lark.rule(f"{string} | /[^\\s,:{{}}\\[\\]<'\"][^,:{{}}\\[\\]<]{{0,63}}/" if quote else string)
        member = f'{key} ":" " "? {value}'
        rules = {
            "array": lark.rule(f'"[" ({value} ("," " "? {value})*)? "]"'),
            "object": lark.rule(f'"{{" ({member} ("," " "? {member})*)? "}}"'),
        }
        lark.add(f"{value}: {' | '.join([string, _NUMBER, *_SCALARS.values(), *rules.values()])}")
        return rules

    def _json(self, schema: Any) -> str:
        own = schema if isinstance(schema, dict) else {}
        if '"$ref"' in json.dumps(own):
            by_type = {"type": sorted(types_of(own, self._root))}
            own = self._definitions | own if self._has_own_schemas else by_type
        return self._lark.json(own, self._is_lenient, self._syntax.spacing)
