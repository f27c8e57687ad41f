"""Reading a GGUF file's metadata so that no key which changes an answer is passed over."""

import math
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "a text"}


class Section:
    """The keys under one prefix. Each method takes some, and raises ValueError for what it cannot accept."""

    def __init__(self, metadata: Mapping[str, Any], prefix: str, defaults: Mapping[str, Any] = {}) -> None:
        self._prefix = prefix
        given = {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}
        self._left = {**defaults, **given}

    def holds_list(self, key: str) -> bool:
        return isinstance(self._left.get(key), list)

    def take(self, key: str, kind: type, default: Any = None) -> Any:
        if key not in self._left:
            return default
        if not _is(value := self._left.pop(key), kind):
            raise ValueError(f"{self.shown(key, value)}, not {_KINDS[kind]}")
        return value

    def take_size(self, key: str, kind: type = int, default: Any = None) -> Any:
        """A positive number, which must be there unless it has a default."""
        if (value := self.take(key, kind, default)) is None or value <= 0:
            raise ValueError(f"{self.shown(key, value)}, not a positive number")
        return value

    def take_list(self, key: str, kind: type, length: int | None = None) -> list[Any] | None:
        if (values := self._left.pop(key, None)) is None:
            return None
        # All of an array's items have one type.
        if not isinstance(values, list) or not all(_is(value, kind) for value in values[:1]):
            raise ValueError(f"{self.shown(key, values)}, not a list in which each is {_KINDS[kind]}")
        if length not in (None, len(values)):
            raise ValueError(f"{self._prefix}{key} has {len(values):,} items, not {length:,}")
        return values

    def take_by_layer(
        self, key: str, layers: int, default: int | None = None, gaps: bool = False, kinds: int = 1
    ) -> list[int]:
        """At most `kinds` positive sizes. With `gaps`, some layers may have 0."""
        if not self.holds_list(key):
            return [self.take_size(key, default=default)] * layers
        sizes = self.take_list(key, int, layers) or []
        if min(sizes) < (0 if gaps else 1) or not 0 < len(set(sizes) - {0}) <= kinds:
            raise ValueError(f"{self.shown(key, sizes)}, but all layers must have one positive size")
        return sizes

    def drop_last_layers(self, layers: int, count: int) -> None:
        """From each list that has an item for every layer."""
        for key in self._left:
            if self.holds_list(key) and len(self._left[key]) == layers:
                self._left[key] = self._left[key][: layers - count]

    def take_rest(self, start: str, kind: type) -> dict[str, Any]:
        keys = [key for key in self._left if key.startswith(start)]
        return {key.removeprefix(start): self.take(key, kind) for key in keys}

    def ignore(self, *patterns: str) -> None:
        """Keys that change no answer. A * stands for anything."""
        for pattern in patterns:
            self._left = {key: value for key, value in self._left.items() if not fnmatchcase(key, pattern)}

    def expect(self, neutral: Mapping[str, tuple[Any, ...]]) -> None:
        """Keys that change no answer while they have one of these values, in every layer."""
        for key in neutral.keys() & self._left.keys():
            values = self._left[key] if self.holds_list(key) else [self._left[key]]
            if all(any(_same(value, allowed) for allowed in neutral[key]) for value in values):
                del self._left[key]

    def refuse_rest(self) -> None:
        for key, value in self._left.items():
            raise self.refusal(key, value)

    def refusal(self, key: str, value: Any) -> ValueError:
        return ValueError(f"{self.shown(key, value)}, which kvpass cannot follow")

    def shown(self, key: str, value: Any) -> str:
        text = "missing" if value is None else repr(value[:40] if isinstance(value, list | str) else value)
        return f"{self._prefix}{key[:80]} is {text[:60]}{'...' * (len(text) > 60)}"


def _is(value: Any, kind: type) -> bool:
    if kind is float:
        return isinstance(value, int | float) and math.isfinite(value)
    return isinstance(value, kind) or (kind is bool and isinstance(value, int) and value in (0, 1))


def _same(value: Any, allowed: Any) -> bool:
    """A file's floats have 32 bits."""
    is_near = isinstance(value, float) and _is(allowed, float) and math.isclose(value, allowed, rel_tol=1e-6)
    return is_near or value == allowed
