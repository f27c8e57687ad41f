"""Holds a reply to a JSON schema or to tool calls, with llguidance."""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import llguidance.hf
from llguidance import LLMatcher, LLTokenizer
from transformers import PreTrainedTokenizerBase

from kvpass.serve import schema_trial
from kvpass.serve.bodies import Function
from kvpass.serve.call_syntax import CallSyntax
from kvpass.serve.constraint import Constraint, bad_schema
from kvpass.serve.refusal import Refusal

# Small models that may write any white space can go on doing so for good.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY = r"/(.|\n)*/"
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}
LONGEST_SCHEMA = 1 << 18  # characters
# Of one schema, and of all. Shorter ones are not deep or wide enough to need a trial, which takes 0.1 s.
_HARMLESS, _HARMLESS_TOGETHER = 1 << 11, 1 << 14


class ToolChoice(NamedTuple):
    """The tools that a reply may call."""

    functions: Sequence[Function]
    is_required: bool
    allows_several: bool


class Grammars:
    """For one tokenizer."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, vocabulary: int, end_tokens: list[int], syntax: CallSyntax
    ) -> None:
        self._tokenizer, self._syntax = tokenizer, syntax
        self._own: LLTokenizer | None = None
        self._specials: dict[str, int] = {}  # those in the syntax, which no string of a grammar matches
        self._others: list[int] = []  # such as <think>, which free text may have
        try:
            self._own = llguidance.hf.from_tokenizer(
                tokenizer, max(vocabulary, len(tokenizer)), end_tokens or None
            )
        except ValueError as error:
            self._obstacle = str(error)
        else:
            added = tokenizer.get_added_vocab().items()
            specials = {text: token for text, token in added if self._own.is_special_token(token)}
            self._specials = {
                t: token for t, token in specials.items() if any(t in part for part in syntax if part)
            }
            self._others = sorted(set(specials.values()) - {*self._specials.values(), *self._own.eos_tokens})
        # What comes before a call's JSON, if anything does.
        first, *rest = self._pieces(syntax.opening)
        self._tag = first if rest or first in self._specials else re.split(r"[\[{]", first)[0].rstrip()

    def triggers(self, tools: ToolChoice) -> list[str]:
        """Once a reply has one of these in it, it is calling. Bare JSON is a call only if it names a tool."""
        syntax = self._syntax
        return (
            [self._tag] if self._tag else [syntax.opening + f.name + syntax.middle for f in tools.functions]
        )

    def bytes_of(self, token: int) -> bytes:
        if self._own is None or self._own.is_special_token(token):
            return self._tokenizer.decode([token]).encode()
        return self._own.decode_bytes([token])

    def constraint(self, schema: dict[str, Any] | None, tools: ToolChoice | None) -> Constraint | None:
        if schema is None and tools is None:
            return None
        param = "response_format" if tools is None else "tools"
        if self._own is None:
            raise Refusal(f"This model's tokenizer cannot be held to a grammar ({self._obstacle}).", param)
        _try_out([_arguments_of(function) for function in tools.functions] if tools else [], "tools")
        _try_out([] if schema is None else [_json(schema)], "response_format")
        grammars = (
            [self._rules_for(tools, has_text=schema is None and not tools.is_required)] if tools else []
        )
        if schema is not None and not (tools and tools.is_required):
            grammars.append([f"start: {_json(schema)}"])
        return Constraint([LLMatcher(self._own, "\n".join(rules), log_level=0) for rules in grammars], param)

    def _rules_for(self, tools: ToolChoice, has_text: bool) -> list[str]:
        syntax, literal, functions = self._syntax, self._literal, list(enumerate(tools.functions))
        more = f"({literal(syntax.between)} call)*" if tools.allows_several and syntax.between else ""
        end = f"{more} {literal(syntax.closing)}"
        rules = [
            *(f"arguments{i}: {_arguments_of(f)}" for i, f in functions),
            f"call: {' | '.join(f'{literal(f.name + syntax.middle)} arguments{i}' for i, f in functions)}",
        ]
        if not has_text:
            return [f"start: {literal(syntax.opening)} call {end}", *rules]

        after_tag = f"{literal(syntax.opening.removeprefix(self._tag))} call {end}"
        if self._tag in self._specials:
            # In pieces it would look like a call, and be held to nothing.
            rules.append(f"TEXT: {_ANY} & ~({_ANY} {json.dumps(self._tag, ensure_ascii=False)} {_ANY})")
            calls = [f"TEXT {literal(self._tag)} {after_tag}"]
        else:
            triggers = list(enumerate(self.triggers(tools)))
            rules += [f"TEXT: {_ANY}", *(f"lead{i}[lazy]: TEXT {literal(text)}" for i, text in triggers)]
            calls = (
                [f"lead0 {after_tag}"] if self._tag else [f"lead{i} arguments{i} {end}" for i, _ in triggers]
            )
        before = f"(TEXT <[{','.join(map(str, self._others))}]>)*" if self._others else ""
        return [f"start: {before} (TEXT | {' | '.join(calls)})", *rules]

    def _pieces(self, text: str) -> list[str]:
        specials = "|".join(map(re.escape, sorted(self._specials, key=len, reverse=True)))
        return list(filter(None, re.split(f"({specials})", text) if specials else [text]))

    def _literal(self, text: str) -> str:
        pieces = self._pieces(text)
        return " ".join(
            f"<[{self._specials[p]}]>" if p in self._specials else json.dumps(p, ensure_ascii=False)
            for p in pieces
        )


def _try_out(schemas: list[str], param: str) -> None:
    if (longest := max(map(len, schemas), default=0)) > LONGEST_SCHEMA:
        raise bad_schema(f"it has {longest} characters, and the limit is {LONGEST_SCHEMA}", param)
    if longest <= _HARMLESS and sum(map(len, schemas)) <= _HARMLESS_TOGETHER:
        return
    rules = {f"schema{i}": schema for i, schema in enumerate(schemas)}
    grammar = "\n".join(f"{name}: {rule}" for name, rule in ({"start": " | ".join(rules)} | rules).items())
    trial = subprocess.run(
        [sys.executable, schema_trial.__file__], input=grammar.encode(), capture_output=True
    )
    if trial.returncode == schema_trial.TOO_SLOW:
        raise bad_schema(f"it takes longer to compile than the limit of {schema_trial.SECONDS} s", param)
    if trial.returncode == 1:  # Python's own, where a crash has another
        trial.check_returncode()
    if trial.returncode:
        raise bad_schema("its references go deeper than the limit of the compiler's stack", param)


def _arguments_of(function: Function) -> str:
    return _json(_parameters_of(function), is_lenient=not function.strict)


def _parameters_of(function: Function) -> dict[str, Any]:
    """A function that names no parameter gets none, rather than any."""
    given = {name: value for name, value in (function.parameters or {}).items() if value not in ({}, [])}
    return (
        _NO_PARAMETERS
        if given.keys() <= {"type", "title", "description"}
        else {"type": "object"} | (function.parameters or {})
    )


def _json(schema: dict[str, Any], is_lenient: bool = False) -> str:
    """If lenient, keywords that no grammar can follow are passed over."""
    style = _JSON_STYLE | {"lenient": is_lenient, "coerce_one_of": is_lenient}
    return f"%json {json.dumps(schema | {'x-guidance': style})}"
