"""All that a chat template says of thoughts and tools. A syntax counts only if it reads a probe back."""

import functools
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from kvpass.text.syntax.calls import CallWriter, Unreadable, learn_calls
from kvpass.text.syntax.forms import PROMPTED, TAG, CallSyntax, Head, Syntax
from kvpass.text.syntax.patterns import Patterns
from kvpass.text.syntax.probes import (
    IDS,
    NAMES,
    PARAMETERS,
    QUESTION,
    RESULT,
    SWITCHES,
    TEXT,
    TOOLS,
    Probes,
    reply,
)
from kvpass.text.syntax.reader import Reader, Start, start_after
from kvpass.text.syntax.turns import Turn, learn_turn
from kvpass.text.syntax.values import Schema

_HARD = {
    "key_a": 'a "b" \\ é\n  {c',
    "key_b": -35,
    "key_c": "2001",
    "key_d": True,
    "key_e": {"k": ["x ] y", None, 1.5, {}]},
}
UNSURE = "its template knows tools, but shows no syntax for calls that can be read back"
_PROMPT_END = 48  # tokens


class Dialect(NamedTuple):
    syntax: Syntax
    header: str
    has_system_role: bool
    takes_many_systems: bool
    keeps_system_with_calls: bool
    no_tools: list[Any] | None  # as the template wants that said
    has_switch: bool  # for thoughts
    lists_tools: bool
    # How the template takes calls back. None if it has no syntax of its own.
    writer: CallWriter | None
    writes_results: bool
    takes_any_id: bool
    example: str  # of a call in its own syntax
    is_unsure: bool  # it knows of tools, but its calls could not be read

    def start_after(self, prompt: Sequence[int]) -> Start:
        return start_after(self.syntax, self.syntax.markers.text_of(prompt[-_PROMPT_END:]), self.header)

    def readers(
        self, start: Start, tools: Mapping[str, Schema], is_json: bool = False
    ) -> Callable[[], Reader]:
        """Makes one for each of a request's replies."""
        return functools.partial(Reader, self.syntax, Patterns(self.syntax, tools, is_json), tools, start)

    def without_thought(self, prompt: str) -> str:
        """Where the template has no switch, an empty thought takes its place."""
        if (thought := self.syntax.thought) is None or self.has_switch:
            return prompt
        opening, closing = map(self.syntax.markers.spelt, thought[:2])
        if prompt.rstrip().endswith(opening.strip()):
            return prompt + closing
        return prompt + (opening + closing) * (thought.field is not None)

    @property
    def thought_summary(self) -> str:
        thought = self.syntax.thought
        return (
            repr(self.syntax.markers.spelt(f"{thought.opening}...{thought.closing}")) if thought else "none"
        )

    @property
    def call_summary(self) -> str:
        cause = UNSURE if self.is_unsure else "its template knows no tools"
        return repr(self.example) if self.writer else f"asked for in <tool_call> tags, as {cause}"


def learn(tokenizer: PreTrainedTokenizerBase, end_tokens: Sequence[int]) -> Dialect:
    probes, templates = Probes(tokenizer, end_tokens), tokenizer.chat_template or ""
    source = "\n".join(templates.values()) if isinstance(templates, dict) else templates
    turn = learn_turn(probes, [source, *tokenizer.get_added_vocab()])
    closing = probes.until_end(turn.ending)
    if closing == turn.ending:  # the tokenizer does not know what ends a turn
        closing = closing[: tag.end()] if turn.text_opening and (tag := TAG.search(closing)) else ""
    syntax = Syntax(probes.markers, turn.thought, turn.text_opening, closing, _prompted(probes), turn.space)
    writer, syntax = _own_calls(probes, turn, syntax)
    system, question = {"role": "system", "content": TEXT}, {"role": "user", "content": QUESTION}
    no_tools: list[Any] | None = None if probes.whole([question]) else []
    lists_tools = NAMES[1] in probes.whole([question], TOOLS)
    on, off = (
        probes.whole([question], no_tools, add_generation_prompt=True, **dict.fromkeys(SWITCHES, s))
        for s in (True, False)
    )
    dialect = Dialect(
        syntax,
        turn.header,
        TEXT in probes.whole([system, question], no_tools),
        probes.whole([system, system, question, reply("Yes"), system, question], no_tools).count(TEXT) == 3,
        writer is None or TEXT in probes.whole([system, question, *_called(writer, IDS[0])], TOOLS),
        no_tools,
        on != off,
        lists_tools and writer is not None,
        writer,
        writer is not None and RESULT in probes.after_question(*_called(writer, IDS[0])),
        writer is not None and RESULT in probes.after_question(*_called(writer, "call_with_a_long_id")),
        probes.markers.spelt(writer.write({"key_a": "its value"})) if writer else "",
        writer is None and (lists_tools or "tool_calls" in source),
    )
    probes.markers.keep_only(json.dumps(syntax[1:], ensure_ascii=False))
    example = dialect.example.replace(NAMES[0], "the_function").replace("key_a", "an_argument")
    return dialect._replace(example=example.replace(IDS[0], "a1b2c3d4e").strip("\n"))


def _prompted(probes: Probes) -> CallSyntax:
    marked = probes.markers.marked
    return PROMPTED._replace(
        heads=(Head(*map(marked, PROMPTED.heads[0])),),
        between=marked(PROMPTED.between or ""),
        closing=marked(PROMPTED.closing),
    )


def _own_calls(probes: Probes, turn: Turn, prompted: Syntax) -> tuple[CallWriter | None, Syntax]:
    """A template that wants arguments as a text may print an object as Python does."""
    for as_text, content in itertools.product((False, True), ("", None)):
        writer = CallWriter(probes, turn, as_text, content)
        with suppress(Unreadable):
            syntax = prompted._replace(calls=learn_calls(writer, turn.text_opening))
            if not syntax.calls.heads[0].first.endswith("{'") and _reads_back(writer, syntax):
                return writer, syntax
    return None, prompted


def _reads_back(writer: CallWriter, syntax: Syntax) -> bool:
    cases: list[list[Any]] = [[_HARD], [{}], [{}, _HARD]]
    for arguments in cases[: 2 if syntax.calls.between is None else 3]:
        reader = Reader(syntax, Patterns(syntax, NAMES), dict.fromkeys(NAMES, PARAMETERS), "anew")
        calls: list[list[str]] = []
        for kind, text in [*reader.add(writer.write(*arguments)), *reader.finish(is_whole=True)]:
            if kind == "call":
                calls.append([text, ""])
            elif kind != "arguments":
                return False
            else:
                calls[-1][1] += text
        if [(name, _parsed(own)) for name, own in calls] != list(zip(NAMES, arguments, strict=False)):
            return False
    return True


def _parsed(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return None


def _called(writer: CallWriter, id_: str) -> list[dict[str, Any]]:
    called = reply(writer.content, {}, as_text=writer.as_text)
    called["tool_calls"][0]["id"] = id_
    return [called, {"role": "tool", "content": RESULT, "tool_call_id": id_, "name": NAMES[0]}]
