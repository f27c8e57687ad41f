"""Holds a reply to a JSON schema or to tool calls, with llguidance."""

import itertools
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import llguidance.hf
from llguidance import LLMatcher, LLTokenizer
from transformers import PreTrainedTokenizerBase

from kvpass.serve import schema_trial
from kvpass.serve.argument_rules import ArgumentRules, without_bounds
from kvpass.serve.bodies import Function
from kvpass.serve.constraint import Constraint, bad_schema
from kvpass.serve.lark import Lark
from kvpass.serve.refusal import Refusal
from kvpass.text.syntax.forms import NAME, Head, Syntax
from kvpass.text.syntax.markers import MARKER
from kvpass.text.syntax.reader import Start

_MOST_TAGS = 128  # each is tried for every token. Numbered ones, which are spare, are left out.
_LINE_ENDS = r"/\n{1,4}/?"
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
        self, tokenizer: PreTrainedTokenizerBase, vocabulary: int, end_tokens: list[int], syntax: Syntax
    ) -> None:
        self._tokenizer, self._syntax = tokenizer, syntax
        self._own: LLTokenizer | None = None
        try:
            self._own = own = llguidance.hf.from_tokenizer(
                tokenizer, max(vocabulary, len(tokenizer)), end_tokens or None
            )
        except ValueError as error:
            self._obstacle = str(error)
        else:
            self._specials = set(filter(own.is_special_token, tokenizer.added_tokens_decoder)) - {
                *own.eos_tokens
            }
            self._spellings = _spellings_of(tokenizer, own)

    def bytes_of(self, token: int) -> bytes:
        if self._own is None or self._own.is_special_token(token):
            return self._tokenizer.decode([token]).encode()
        return self._own.decode_bytes([token])

    def constraint(
        self, schema: dict[str, Any] | None, tools: ToolChoice | None, start: Start
    ) -> Constraint | None:
        """A thought is free. What follows it is held to the schema, or to the tools."""
        if schema is None and tools is None:
            return None
        try:
            return self._constraint(schema, tools, start)
        except Refusal:
            if tools is None or (looser := list(map(_loosened, tools.functions))) == list(tools.functions):
                raise
        return self._constraint(schema, tools._replace(functions=looser), start)

    def _constraint(
        self, schema: dict[str, Any] | None, tools: ToolChoice | None, start: Start
    ) -> Constraint:
        param = "response_format" if tools is None else "tools"
        if self._own is None:
            raise Refusal(f"This model's tokenizer cannot be held to a grammar ({self._obstacle}).", param)
        grammars: list[str] = []
        if tools:
            lark, has_text = (
                Lark(self._syntax.markers, self._specials),
                schema is None and not tools.is_required,
            )
            answer = lark.rule(self._calls_or_text(lark, tools, has_text, start))
            _try_out(lark.schemas, "tools")
            grammars += map(lark.grammar, list(self._with_thought(lark, answer, start, has_text)))
        if schema is not None and not (tools and tools.is_required):
            lark, syntax = Lark(self._syntax.markers, self._specials), self._syntax
            answer = f"{lark.literal('' if start == 'in text' else syntax.text_opening)} {lark.json(schema)}"
            _try_out(lark.schemas, "response_format")
            grammars += map(lark.grammar, list(self._with_thought(lark, answer, start, False)))
        return Constraint(
            [LLMatcher(self._own, grammar, log_level=0) for grammar in grammars], param, self._spellings
        )

    def _with_thought(self, lark: Lark, answer: str, start: Start, may_end_there: bool) -> Iterator[str]:
        """With one and without, as two grammars. In one, their beginnings could clash."""
        if (thought := self._syntax.thought) and (aside := self._syntax.aside) and start != "in text":
            # With channels, any number of messages may come first. A text among them would not be JSON.
            openings = " | ".join(map(lark.literal, [thought.opening, *[aside] * may_end_there]))
            answer = (
                f"(({openings}) {lark.text(thought.closing)} {lark.text_up_to(thought.closing)})* {answer}"
            )
        if start != "in thought":
            yield answer
        if (thought := self._syntax.thought) and start in ("anew", "in thought"):
            opening = (
                f"{_LINE_ENDS} {lark.literal(thought.opening.strip(chr(10)))}" if start == "anew" else ""
            )
            closing, space = thought.closing.strip(), thought.closing.removeprefix(thought.closing.rstrip())
            spaces = " ".join(f"{lark.literal(own)}?" for own in space)
            rest = f"{lark.text_up_to(closing)} {spaces} {answer}"
            yield f"{opening} {lark.text(closing)} ({rest}{' | TEXT' * may_end_there})"

    def _calls_or_text(self, lark: Lark, tools: ToolChoice, has_text: bool, start: Start) -> str:
        syntax, calls = self._syntax, self._syntax.calls
        rules = {function.name: ArgumentRules(lark, calls, function) for function in tools.functions}

        def call(head: Head) -> str:
            return lark.rule(
                " | ".join(
                    own.after(head.name.replace(NAME, name), head.first.replace(NAME, name))
                    for name, own in rules.items()
                )
            )

        heads = {head.opening.lstrip("\n"): call(head) for head in calls.heads}
        opening, own = next(iter(heads.items()))
        more = (
            f"({lark.literal(calls.between)} {own})*"
            if tools.allows_several and calls.between is not None
            else ""
        )
        end = f"{more} {lark.literal(calls.closing)} {_LINE_ENDS}"
        at_once = [f"{_LINE_ENDS} {lark.literal(lead)} {rule} {end}" for lead, rule in heads.items()]
        if not has_text:
            return " | ".join(at_once)

        if syntax.text_opening:
            lead = calls.gap + opening if calls.gap and calls.gap.strip() else ""
            ways = [f"TEXT {lark.literal(syntax.text_closing.rstrip())} {_LINE_ENDS}"] * bool(
                MARKER.match(syntax.text_closing)
            )
            ways += ["TEXT", *([f"{lark.text_up_to(lead)} {own} {end}"] if lead else ())]
            text = f"{lark.text(lead)} ({' | '.join(ways)})"
            return (
                text
                if start == "in text"
                else " | ".join([f"{lark.literal(syntax.text_opening)} {text}", *at_once])
            )
        if tag := calls.tag:
            ways = [f"{lark.text_up_to(tag)} {lark.literal(opening.lstrip().removeprefix(tag))} {own} {end}"]
            if syntax.text_closing.startswith(tag):
                ways.append(f"{lark.text_up_to(tag)} {lark.literal(syntax.text_closing.removeprefix(tag))}")
        else:
            # Bare JSON is a call only once it has named a tool.
            name, first = calls.heads[0][1:]
            leads = ((opening + name.replace(NAME, key) + first, rule) for key, rule in rules.items())
            ways = [f"{lark.text_up_to(lead)} {rule.after('', '')} {end}" for lead, rule in leads]
        return f"{lark.text(tag)} (TEXT | {' | '.join(ways)})"


def _spellings_of(tokenizer: PreTrainedTokenizerBase, own: LLTokenizer) -> dict[int, list[int]]:
    """Of tags such as <b> and </think>, which are text to the tokenizer and special to llguidance."""
    tags = {
        id_: token.content
        for id_, token in tokenizer.added_tokens_decoder.items()
        if own.is_special_token(id_)
        and not (token.special or id_ in own.eos_tokens or re.search(r"\d\d|\d>", token.content))
    }
    return {id_: own.greedy_tokenize(text) for id_, text in itertools.islice(tags.items(), _MOST_TAGS)}


def _loosened(function: Function) -> Function:
    return (
        function
        if function.strict
        else function.model_copy(update={"parameters": without_bounds(function.parameters)})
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
