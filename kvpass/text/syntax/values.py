"""Arguments that are not spelt as JSON: what their schema says of them, and what they stand for."""

import ast
import json
import re
from typing import Any

Schema = dict[str, Any]
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_ALL = frozenset({*TYPES.values(), "null"})
_WORDS = {"True": "true", "False": "false", "None": "null"}
_DEEPEST, _MOST_OPTIONS = 8, 64  # references in a row, and members of a union
_STRING = r"""(?P<json>"(?:[^"\\]|\\.)*")|(?P<python>'(?:[^'\\]|\\.)*')"""
_WORD = r"(?P<key>[^\s,:{}\[\]][^,:{}\[\]]*(?=:))|[A-Z][a-z]+"


def resolved(schema: Any, root: Schema) -> Schema:
    """What a reference within `root` leads to. Anything, if it leads nowhere."""
    for _ in range(_DEEPEST):
        if isinstance(schema, dict) and isinstance(alone := schema.get("allOf"), list) and len(alone) == 1:
            schema = alone[0]  # as older generators wrap a reference
        if not isinstance(schema, dict) or not isinstance(path := schema.get("$ref"), str):
            break
        schema = root
        for part in path.split("/")[1:]:
            schema = schema.get(part) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def properties_of(schema: Schema, root: Schema) -> Schema:
    """With those of its alternatives and its parts."""
    own, found = resolved(schema, root), dict[str, list[Any]]()
    lists = (
        own[name][:_MOST_OPTIONS] for name in ("anyOf", "oneOf", "allOf") if isinstance(own.get(name), list)
    )
    for part in (own, *(resolved(member, root) for members in lists for member in members)):
        for key, value in (
            properties.items() if isinstance(properties := part.get("properties"), dict) else ()
        ):
            found.setdefault(key, []).append(value)
    return {key: values[0] if len(values) == 1 else {"anyOf": values} for key, values in found.items()}


def schema_of(key: str, root: Schema) -> Any:
    return properties_of(root, root).get(key, resolved(root, root).get("additionalProperties"))


def options_of(schema: Any, root: Schema) -> list[Schema]:
    """The members of a union, or else the schema itself. Too many count as anything."""
    options, pending = list[Schema](), [schema]
    for _ in range(_MOST_OPTIONS):
        union = (own := resolved(pending.pop(), root)).get("anyOf") or own.get("oneOf")
        if isinstance(union, list):
            pending += union[:_MOST_OPTIONS]
        else:
            options.append(own)
        if not pending:
            return options
    return [{}]


def choices_of(option: Schema) -> list[Any] | None:
    listed = [option["const"]] if "const" in option else option.get("enum")
    return listed if isinstance(listed, list) else None


def types_of(schema: Any, root: Schema) -> frozenset[str]:
    found: set[str] = set()
    for option in options_of(schema, root):
        named = [kind] if isinstance(kind := option.get("type"), str) else kind
        listed = map(type_of, choices) if (choices := choices_of(option)) else _ALL
        found |= _ALL.intersection(map(str, named) if isinstance(named, list) else listed)
    return frozenset(found | {"integer"} if "number" in found else found) or _ALL


def type_of(value: Any) -> str:
    return TYPES.get(type(value), "null")


def read_literal(text: str, quote: str | None) -> Any:
    """JSON, Python's spelling, or one with bare keys and its own quote. Raises ValueError."""

    def as_json(found: re.Match[str]) -> str:
        if found.lastgroup == "python":
            return json.dumps(ast.literal_eval(found[0]))
        if found.lastgroup in ("raw", "key"):
            return json.dumps(found[found.lastgroup])
        return _WORDS.get(found[0], found[0])

    def refuse(word: str) -> None:
        raise ValueError(word)

    strings = f"{re.escape(quote)}(?P<raw>.*?){re.escape(quote)}" if quote else _STRING
    try:
        return json.loads(re.sub(f"(?s){strings}|{_WORD}", as_json, text), parse_constant=refuse)
    except (SyntaxError, RecursionError) as error:
        raise ValueError(text) from error


def unescaped(escape: str) -> str:
    """Of one escape, or of a pair of surrogates."""
    if escape[1] == "x":
        return chr(int(escape[2:], 16))
    if escape[1] not in 'unrtbf/\\"':
        return "'" if escape[1] == "'" else escape
    return json.loads(f'"{escape}"').encode(errors="replace").decode()
