"""Results go to standard output, and all else to standard error."""

import json
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]

# What a terminal would obey.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write(text: str) -> None:
    """As it is, unless a terminal would take it for commands, or its encoding lacks a character."""
    if sys.stdout.isatty():
        text = _escaped(text)
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


class ReplyWriter:
    """A reply's text is its result. Its thought is not, and a terminal shows that dimmed."""

    def __init__(self) -> None:
        self._has_thought = False

    def __call__(self, piece: tuple[str, str]) -> None:
        kind, text = piece
        if kind == "thought":
            typer.secho(_escaped(text), err=True, nl=False, dim=True)
        else:
            typer.echo("\n\n" * self._has_thought, err=True, nl=False)
            write(text)
        self._has_thought = kind == "thought"


def show(result: Any, text: object, as_json: bool) -> None:
    write(f"{json.dumps(_finite(result)) if as_json else text}\n")


def log(message: str) -> None:
    """On one line."""
    print(f"kvpass: {_escaped(' '.join(message.split()))}", file=sys.stderr, flush=True)


@contextmanager
def warnings_as_lines() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *_, **__: log(f"warning: {str(text).removeprefix('kvpass: ')}")
        yield


def _escaped(text: str) -> str:
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def _finite(result: Any) -> Any:
    """JSON has no NaN and no infinity."""
    return json.loads(json.dumps(result), parse_constant=lambda _: None)
