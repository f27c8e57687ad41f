"""The grammar of one call's arguments. They may come in any order, and each at most once."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kvpass.serve.bodies import Function
from kvpass.serve.lark import Lark
from kvpass.text.syntax.forms import CallSyntax, Pairs
from kvpass.text.syntax.values import Schema, choices_of, options_of, properties_of, resolved, types_of

_NOTES = {"$defs", "definitions", "$schema", "$id", "$comment", "title", "description", "examples", "default"}
# Any other keyword may tie an object's members to each other.
_PLAIN = {*_NOTES, "type", "properties", "required", "additionalProperties"}
_COMPOSING = {"anyOf", "oneOf", "allOf", "enum", "const", "patternProperties"}
_BOUNDS = {"pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_BOUNDS |= {"minLength", "maxLength", "minItems", "maxItems"}
_MOST_KEYS = 64  # a rule's parameter has a bit for each
_MOST_NESTED, _DEEPEST = 1024, 4  # members of a tool's objects, up to which those may come in any order too
_MOST_COPIED = 1 << 18  # characters of a schema, of which each value that refers to it gets a copy
_KEY, _JSON_KEY = "/[A-Za-z_][A-Za-z0-9_-]{0,63}/", r'/"([^"\\\x00-\x1f]|\\["\\\/bfnrt])*"/'
_SCALARS = {"boolean": '"true" | "false" | "True" | "False"', "null": '"null" | "None"'}
_NUMBER = r"/-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?([eE][+-]?[0-9]{1,2})?/"


def parameters_of(function: Function) -> Schema:
    """A function that names no parameter gets none, rather than any."""
    given = {name: value for name, value in (function.parameters or {}).items() if value not in ({}, [])}
    if given.keys() <= {"type", "title", "description"}:
        return {"type": "object", "additionalProperties": False}
    return {"type": "object"} | (function.parameters or {})


def without_bounds(schema: Any) -> Any:
    """No grammar can follow some patterns and bounds. A property of such a name has a schema, and stays."""
    if not isinstance(schema, dict):
        return list(map(without_bounds, schema)) if isinstance(schema, list) else schema
    kept = (name for name in schema if name not in _BOUNDS or isinstance(schema[name], dict))
    return {
        name: schema[name] if name in ("enum", "const") else without_bounds(schema[name]) for name in kept
    }


class _Object(NamedTuple):
    properties: Schema  # those that are required come first
    required: int
    others: Any  # the schema of any other member, or False

    @classmethod
    def of(cls, schema: Schema, root: Schema) -> "_Object":
        own, properties = resolved(schema, root), properties_of(schema, root)
        listed = given if isinstance(given := own.get("required"), list) else []
        required = {key: properties.get(key, {}) for key in listed if isinstance(key, str)}
        return cls(required | properties, len(required), own.get("additionalProperties", not properties))


class ArgumentRules:
    def __init__(self, lark: Lark, syntax: CallSyntax, function: Function) -> None:
        self._lark, self._syntax, self._is_lenient = lark, syntax, not function.strict
        self._root = root = parameters_of(function)
        self._rebased = _rebase(json.dumps(root))
        self._nested, self._copied, self._arguments = 0, 0, ""

    def after(self, head: str, first: str) -> str:
        """With the call's head, which has no more slots for its name."""
        lark, pairs, own = self._lark, self._syntax.pairs, _Object.of(self._root, self._root)
        if pairs is None:
            self._arguments = self._arguments or lark.rule(self._object(self._root, 0) or self._whole())
            return f"{lark.literal(head + first)} {self._arguments}"
        ways = [] if own.required else [lark.literal(head + pairs.empty)]
        if own.properties or own.others is not False:
            ends = map(lark.literal, (pairs.separator, pairs.done))
            self._arguments = self._arguments or self._members(own, self._pair, _KEY, str, *ends)
            ways.append(f"{lark.literal(head + first)} {self._arguments}")
        return f"({' | '.join(ways)})"

    def _whole(self) -> str:
        return self._lark.json(self._root, self._is_lenient, self._syntax.spacing)

    def _object(self, schema: Schema, depth: int) -> str | None:
        """As JSON. None if only llguidance's own rule can follow it, which keeps the schema's order."""
        own, given = _Object.of(schema, self._root), resolved(schema, self._root)
        is_plain = given.keys().isdisjoint(_COMPOSING) if self._is_lenient else given.keys() <= _PLAIN
        if not (is_plain and own.properties and given.get("type", "object") == "object"):
            return None
        self._nested += len(own.properties)
        space, gap = self._spaces

        def member(key: str, schema: Any) -> str:
            return f'{key} ":" {gap} {self._value(schema, depth + 1)}'

        spell = functools.partial(json.dumps, ensure_ascii=False)
        members = self._members(own, member, _JSON_KEY, spell, f'"," {gap}', f'{space} "}}"')
        return '"{" ' + (f"{space} {members}" if own.required else f'({space} {members} | "}}")')

    def _value(self, schema: Any, depth: int) -> str:
        """As JSON."""
        given, root = resolved(schema, self._root), self._root
        if depth <= _DEEPEST and self._nested < _MOST_NESTED:
            options = options_of(schema, root)
            others = [option for option in options if option.get("type") != "null"]
            if given.keys() - _NOTES == {"anyOf"} and len(others) == 1 < len(options):
                return f'({self._value(others[0], depth + 1)} | "null")'
            if rule := self._object(given, depth):
                return f"({rule})"
            is_list = given.get("type") == "array" and given.keys() <= {*_NOTES, "type", "items", "minItems"}
            if (
                is_list
                and given.get("minItems", 0) in (0, 1)
                and (rule := self._object(given.get("items", {}), depth))
            ):
                item, (space, gap) = self._lark.rule(rule), self._spaces
                items = f'({space} {item} ("," {gap} {item})* {space})'
                return f'"[" {items}{"" if given.get("minItems") else "?"} "]"'
        return self._json(schema)

    @property
    def _spaces(self) -> tuple[str, str]:
        """Within brackets, and after a comma or a colon."""
        space = r"/\s{1,64}/?" if self._syntax.spacing == "free" else ""
        return space, {"usual": '" "', "compact": '" "?', "free": space}[self._syntax.spacing]

    def _members(
        self,
        own: _Object,
        member: Callable[[str, Any], str],
        any_key: str,
        spell: Callable[[str], str],
        separator: str,
        done: str,
    ) -> str:
        """At least one. A bit is set for each that has come."""
        lark, keys = self._lark, [json.dumps(spell(key), ensure_ascii=False) for key in own.properties]
        more, rest, counted = lark.name(), lark.name(), min(len(keys), _MOST_KEYS)
        rules = list(map(lark.rule, map(member, keys, own.properties.values())))
        ways = [f"{rule} {rest}::set_bit({i}) %if bit_clear({i})" for i, rule in enumerate(rules[:counted])]
        if own.others is not False:
            other = lark.terminal(f"{any_key} & ~({' | '.join(keys)})" if keys else any_key)
            rules.append(lark.rule(member(other, own.others)))
        ways += (f"{rule} {rest}::_" for rule in rules[counted:])
        has_room = "" if rules[counted:] else f" %if not(is_ones([0:{counted}]))"
        has_all = f" %if is_ones([0:{min(counted, own.required)}])" if own.required else ""
        lark.add(f"{more}::_ : {' | '.join(ways)}")
        lark.add(f"{rest}::_ : {lark.rule(separator)} {more}::_{has_room} | {lark.rule(done)}{has_all}")
        return f"{more}::0x0"

    def _pair(self, key: str, schema: Any) -> str:
        lark, pairs, types = self._lark, self._syntax.pairs, types_of(schema, self._root)
        assert pairs is not None
        ways = []
        if "string" in types:
            ways.append(f"{lark.literal(pairs.string.before)} {self._string(pairs, schema)}")
        # Without quotes, any string has all other values in it.
        if types != {"string"} and (pairs.shows_types or "string" not in types):
            values = " | ".join(self._others(pairs, schema, types))
            ways.append(f"{lark.literal(pairs.other.before)} ({values}) {lark.literal(pairs.other.after)}")
        return f"{key} ({' | '.join(ways)})"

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
            yield self._value(schema, 1) if nested else self._json(schema)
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
        if '"$ref"' in (text := json.dumps(own)):
            self._copied += len(self._rebased)
            if self._copied > _MOST_COPIED:
                own = {"type": sorted(types_of(own, self._root))}
            else:
                root = {name: value for name, value in json.loads(self._rebased).items() if name != "$id"}
                own = json.loads(_rebase(text)) | {"$defs": {"root": root}}
        return self._lark.json(own, self._is_lenient, self._syntax.spacing)


def _rebase(schema: str) -> str:
    """Its references then lead into a copy of the tool's whole schema."""
    return schema.replace('"$ref": "#', '"$ref": "#/$defs/root')
