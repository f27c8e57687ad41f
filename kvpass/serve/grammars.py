"""Holds a reply to a JSON schema or to tool calls, with llguidance."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import llguidance.hf
import numpy as np
from llguidance import LLMatcher, LLTokenizer
from transformers import PreTrainedTokenizerBase

from kvpass.serve.bodies import Function
from kvpass.serve.call_syntax import CallSyntax
from kvpass.serve.refusal import Refusal

# Small models that may write any white space can go on doing so for good.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS = {"type": "object", "additionalProperties": False}


class Offer(NamedTuple):
    """The tools that a reply may call."""

    functions: Sequence[Function]
    is_required: bool
    allows_several: bool


class Constraint:
    """Of one choice."""

    def __init__(self, matcher: LLMatcher, param: str) -> None:
        self._matcher, self._param = matcher, param

    def twin(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._param)

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def forbidden(self, vocabulary: int) -> np.ndarray:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        return allowed[:vocabulary] == 0

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().split("\n<state>")[0].split())[:300]
            raise Refusal(
                f"The schema cannot be followed: {cause}. Simplify it.", self._param, "invalid_schema"
            )


class Grammars:
    """For one tokenizer."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, vocabulary: int, end_tokens: list[int], syntax: CallSyntax
    ) -> None:
        self._tokenizer, self._syntax = tokenizer, syntax
        self._own: LLTokenizer | None = None
        self._specials: dict[str, int] = {}  # those in the syntax, which no string of a grammar matches
        try:
            self._own = llguidance.hf.from_tokenizer(
                tokenizer, max(vocabulary, len(tokenizer)), end_tokens or None
            )
        except ValueError as error:
            self._obstacle = str(error)
        else:
            self._specials = {
                text: token
                for text, token in tokenizer.get_added_vocab().items()
                if any(text in part for part in syntax if part) and self._own.is_special_token(token)
            }
        # Once a reply has this in it, it is calling.
        self.trigger = self._pieces(syntax.opening)[0]

    def bytes_of(self, token: int) -> bytes:
        if self._own is None or self._own.is_special_token(token):
            return self._tokenizer.decode([token]).encode()
        return self._own.decode_bytes([token])

    def constraint(self, schema: dict[str, Any] | None, offer: Offer | None) -> Constraint | None:
        if schema is None and offer is None:
            return None
        param = "response_format" if offer is None else "tools"
        if self._own is None:
            raise Refusal(f"This model's tokenizer cannot be held to a grammar ({self._obstacle}).", param)
        rules = [f"start: {_json(schema or {})}"] if offer is None else self._rules_for(offer, schema)
        constraint = Constraint(LLMatcher(self._own, "\n".join(rules), log_level=0), param)
        constraint.twin().forbidden(0)  # so that a bad schema is refused before any reply has begun
        return constraint

    def _rules_for(self, offer: Offer, schema: dict[str, Any] | None) -> list[str]:
        syntax, literal = self._syntax, self._literal
        calls = (f"{literal(f.name + syntax.middle)} {_json(_parameters_of(f))}" for f in offer.functions)
        opening = literal(syntax.opening.removeprefix(self.trigger))
        more = f"({literal(syntax.between)} call)*" if offer.allows_several and syntax.between else ""
        rules = [
            f"calls: {opening} call {more} {literal(syntax.closing)}",
            f"call: {' | '.join(calls)}",
            r"TEXT: /(.|\n)*/",
        ]
        trigger = literal(self.trigger)
        if offer.is_required:
            return [f"start: {trigger} calls", *rules]
        if schema is not None:
            return [f"start: {_json(schema)} | {trigger} calls", *rules]
        if self.trigger in self._specials:
            return [f"start: TEXT ({trigger} calls)?", *rules]
        return ["start: TEXT | lead calls", f"lead[lazy]: TEXT {trigger}", *rules]

    def _pieces(self, text: str) -> list[str]:
        specials = "|".join(map(re.escape, sorted(self._specials, key=len, reverse=True)))
        return list(filter(None, re.split(f"({specials})", text) if specials else [text]))

    def _literal(self, text: str) -> str:
        pieces = self._pieces(text)
        return " ".join(
            f"<[{self._specials[p]}]>" if p in self._specials else json.dumps(p, ensure_ascii=False)
            for p in pieces
        )


def _parameters_of(function: Function) -> dict[str, Any]:
    """A function that names no parameter gets none, rather than any."""
    given = {name: value for name, value in (function.parameters or {}).items() if value not in ({}, [])}
    return (
        _NO_PARAMETERS
        if given.keys() <= {"type", "title", "description"}
        else {"type": "object"} | (function.parameters or {})
    )


def _json(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}"
