"""Takes a reply apart as it comes: its thought, its text, and each call's name and arguments."""

import functools
import json
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from typing import Literal, NamedTuple, TypeVar

import regex

from kvpass.text.syntax.forms import Pairs, Syntax
from kvpass.text.syntax.patterns import Pattern, Patterns, compiled
from kvpass.text.syntax.values import Schema, read_literal, schema_of, type_of, types_of, unescaped

Kind = Literal["thought", "text", "call", "arguments"]
# Where the prompt has left the reply. After "thought" it has closed an empty one.
Start = Literal["anew", "in thought", "after thought", "in text"]
Result = TypeVar("Result")
Reading = Generator[None, None, Result]  # it yields whenever it needs more text
Emit = Callable[[str], None]


class Piece(NamedTuple):
    kind: Kind
    text: str  # of a call, its name; of arguments, the next part of their JSON


def start_after(syntax: Syntax, prompt_end: str, header: str) -> Start:
    """`header` is what every reply's prompt ends with, before any thought."""
    if syntax.thought is None:
        return "anew"
    end, opening, closing = (text.strip() for text in (prompt_end, *syntax.thought[:2]))
    if end.endswith(opening):
        return "in thought"
    is_closed = end.endswith(closing) and (opening in end or not header.rstrip().endswith(closing))
    return "after thought" if is_closed and end.rpartition(opening)[2].strip() in (closing, end) else "anew"


class Reader:
    """For one reply, whose calls a grammar has kept to the syntax. `tools` has each one's parameters."""

    def __init__(self, syntax: Syntax, patterns: Patterns, tools: Mapping[str, Schema], start: Start) -> None:
        self._syntax, self._patterns, self._tools = syntax, patterns, tools
        self.markers = syntax.markers
        self.held = ""  # what may be the beginning of a tag
        self.part: Kind | None = None  # that it is in
        self._pieces: list[Piece] = []
        self._has_ended, self._is_whole = False, True
        self._reading = self._reply(start)
        next(self._reading, None)

    def add(self, text: str) -> list[Piece]:
        self.held += text
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self, is_whole: bool) -> list[Piece]:
        self._has_ended, self._is_whole = True, is_whole
        return self.add("")

    def _reply(self, start: Start) -> Reading[None]:
        found = yield from self._message(start)
        # With channels, a reply is any number of messages.
        while found and found.groupdict().get("more"):
            found = yield from self._message("anew")
        yield from self._calls(found)
        while not self._has_ended:
            self.held = ""
            yield

    def _message(self, start: Start) -> Reading[regex.Match[str] | None]:
        """Up to a call's head, or to the next message."""
        patterns, thought = self._patterns, self._syntax.thought
        if thought and start != "in text":
            found = None if start == "in thought" else (yield from self._expect(patterns.thought_opening))
            if start == "in thought" or (found and found["opening"]):
                self.part = "thought"
                if not (found := (yield from self._thought(thought.opening if found else ""))):
                    return None
            yield from self._skip_space(thought.closing if found or start == "after thought" else "")
            if found and self._syntax.aside:
                return found
        found = None if start == "in text" else (yield from self._expect(patterns.answer))
        if not (found and found.groupdict().get("name")):
            self.part = "text"
            yield from self._skip_space(self._syntax.space * (start != "in text"))
            if not (found := (yield from self._until(patterns.text_end, self._emitter("text")))):
                self._emit("text", "" if self._holds_no_text() else self.held)
        return found

    def _thought(self, opening: str) -> Reading[regex.Match[str] | None]:
        yield from self._skip_space(opening)
        if not (found := (yield from self._until(self._patterns.thought_closing, self._emitter("thought")))):
            self._emit("thought", self.held)
        return found

    def _holds_no_text(self) -> bool:
        """But its closing, or a call that was cut short before its arguments."""
        closing, held = self._syntax.text_closing, self.held
        if closing.startswith(held):
            return self._is_whole and held.rstrip() == closing.rstrip()
        return not self._is_whole and len(held.strip()) >= max(3, len(self._syntax.calls.tag))

    def _calls(self, head: regex.Match[str] | None) -> Reading[None]:
        while head:
            pairs, self.part = self._syntax.calls.pairs, "call"
            self._emit("call", head["name"])
            if pairs is None:
                yield from self._balanced(self._emitter("arguments"))
            elif head["empty"] is None:
                yield from self._pairs(pairs, self._tools[head["name"]])
            else:
                self._emit("arguments", "{}")
            head = yield from self._expect(self._patterns.next_call)

    def _pairs(self, pairs: Pairs, schema: Schema) -> Reading[None]:
        lead, parts = "{", list[str]()
        while found := (yield from self._until(self._patterns.key_end, parts.append)):
            key = self.markers.spelt("".join(parts))
            self._emit("arguments", f"{lead}{json.dumps(key, ensure_ascii=False)}: ")
            types = types_of(schema_of(key, schema), schema)
            is_string = found["string"] is not None if pairs.shows_types else types == {"string"}
            if not (found := (yield from self._string() if is_string else self._other(pairs, types))):
                return
            if found["done"] is not None:
                return self._emit("arguments", "}")
            lead, parts = ", ", []

    def _string(self) -> Reading[regex.Match[str] | None]:
        def emit(text: str) -> None:
            self._emit("arguments", json.dumps(self.markers.spelt(text), ensure_ascii=False)[1:-1])

        self._emit("arguments", '"')
        while found := (yield from self._until(self._patterns.string_end, emit)):
            if found.lastgroup != "escape":
                self._emit("arguments", '"')
                break
            emit(unescaped(found[0]))
        return found

    def _other(self, pairs: Pairs, types: frozenset[str]) -> Reading[regex.Match[str] | None]:
        parts, may_be_string = list[str](), "string" in types and not pairs.shows_types
        while not (self.held or self._has_ended):
            yield
        # A string within it may spell what would end it.
        if self.held.startswith(("[", "{")) and not may_be_string:
            yield from self._balanced(parts.append)
        if found := (yield from self._until(self._patterns.other_end, parts.append)):
            spelt = self.markers.spelt
            encoded = json.dumps(text := spelt("".join(parts)), ensure_ascii=False)
            with suppress(ValueError):
                value = read_literal(text, spelt(pairs.own_quote or ""))
                if not may_be_string or type_of(value) in types - {"string"}:
                    encoded = json.dumps(value, ensure_ascii=False, allow_nan=False)
            self._emit("arguments", encoded.encode(errors="replace").decode())
        return found

    def _balanced(self, emit: Emit) -> Reading[None]:
        """From a bracket to the one that closes it."""
        depth = 0
        while found := (yield from self._until(self._patterns.structure, emit)):
            emit(mark := found[0])
            if mark in "[]{}":
                if not (depth := depth + (1 if mark in "[{" else -1)):
                    return
                continue
            end = compiled(regex.escape(mark) + r"|\\." * (mark in "\"'"))
            while found := (yield from self._until(end, emit)):
                emit(found[0])
                if found[0] == mark:
                    break

    def _until(self, pattern: Pattern, emit: Emit) -> Reading[regex.Match[str] | None]:
        """Emits what comes before the first match. None if the reply ends first."""
        while True:
            text, found = self.held, pattern.search(self.held, partial=True)
            emit(text[: (start := found.start() if found else len(text))])
            if found and not found.partial:
                self.held = text[found.end() :]
                return found
            self.held = text[start:]
            if self._has_ended:
                return None
            yield

    def _expect(self, pattern: Pattern) -> Reading[regex.Match[str] | None]:
        """Takes a match just here, if there is one."""
        while (found := pattern.match(self.held, partial=True)) and found.partial:
            if self._has_ended:
                return None
            yield
        self.held = self.held[found.end() if found else 0 :]
        return found

    def _skip_space(self, tag: str) -> Reading[None]:
        """What the template writes at this tag's end."""
        for space in tag.removeprefix(tag.rstrip()):
            yield from self._expect(compiled(regex.escape(space)))

    def _emitter(self, kind: Kind) -> Emit:
        return functools.partial(self._emit, kind)

    def _emit(self, kind: Kind, text: str) -> None:
        if text := self.markers.shown(text) if kind == "text" else self.markers.spelt(text):
            self._pieces.append(Piece(kind, text))
