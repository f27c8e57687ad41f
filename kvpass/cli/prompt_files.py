"""Reads prompts as people save them: in any Unicode encoding, with any line ends and blank lines."""

import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kvpass.errors import KVPassError

if TYPE_CHECKING:
    from kvpass.text.prompts import Prompt

STANDARD_INPUT = Path("-")
LARGEST_FILE = 256 << 20
_FORMS = 'a text in quotes, or an object with "prompt", "text", "turns" or "messages"'


class Entry(NamedTuple):
    prompt: "Prompt"
    place: str = "The prompt"  # for errors
    line: int | None = None
    id: Any = None


def name_of(path: Path) -> str:
    return "Standard input" if path == STANDARD_INPUT else str(path)


def read_text(path: Path) -> str:
    try:
        with (
            open(sys.stdin.fileno(), "rb", closefd=False)
            if path == STANDARD_INPUT
            else path.expanduser().open("rb") as file
        ):
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise KVPassError(f"{name_of(path)} cannot be read: {error.strerror}. Check the path.") from None
    if len(data) > LARGEST_FILE:
        raise KVPassError(f"{name_of(path)} is larger than {LARGEST_FILE >> 20} MiB. Split it.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        text = error.object[: error.start].decode(error.encoding) + "\0"  # which no text has either
    text = re.sub(r"\r\n?", "\n", text)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise KVPassError(
            f"{name_of(path)}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8."
        )
    # Files that were joined with cat have a BOM at the start of each.
    text = re.sub("(?m)^\ufeff", "", text)
    if not text.strip():
        raise KVPassError(f"{name_of(path)} is empty. Give it some text.")
    return text


def read_prompt(path: Path) -> str:
    """All of the file, but for blank lines at its ends and its last line end."""
    lines = read_text(path).split("\n")
    filled = [number for number, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[filled[0] : filled[-1] + 1])


def read_corpus(path: Path) -> list[Entry]:
    """JSON Lines, or one text without its blank lines."""
    if is_json_lines(path):
        return read_json_lines(path, skips_blank_texts=True)
    return [Entry("\n".join(line for line in read_text(path).split("\n") if line.strip()), name_of(path))]


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson")


def read_json_lines(path: Path, skips_blank_texts: bool = False) -> list[Entry]:
    entries = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            place = f"{name_of(path)}, line {number}"
            try:
                value = json.loads(line)
                json.dumps(value, ensure_ascii=False).encode()  # raises for half a surrogate pair
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "it cannot be read as text")
                raise KVPassError(
                    f"{place}: this is not JSON ({cause}). Each line must be {_FORMS}."
                ) from None
            id_ = value.get("id", value.get("question_id")) if isinstance(value, dict) else None
            if prompt := _prompt_in(value, place):
                entries.append(Entry(prompt, place, number, id_))
            elif not skips_blank_texts:
                raise KVPassError(f"{place}: the prompt is empty. Give it some text, or leave the line out.")
    return entries


def _prompt_in(value: Any, place: str) -> "Prompt":
    if isinstance(value, dict):
        turns = value.get("turns")
        first_turn = turns[0] if isinstance(turns, list) and turns else None
        given = [*(value.get(name) for name in ("messages", "prompt", "text")), first_turn]
        value = next(filter(None, given), "" if "" in given else None)
    if isinstance(value, str):
        return value if value.strip() else ""
    if not isinstance(value, list) or not value:
        raise KVPassError(f"{place}: there is no prompt. Each line must be {_FORMS}.")
    return [_message_in(message, place) for message in value]


def _message_in(message: Any, place: str) -> dict[str, Any]:
    if isinstance(message, dict) and isinstance(message.get("role"), str):
        content = message.get("content") or ("" if message.get("tool_calls") else message.get("content"))
        if isinstance(content, list) and all(
            isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
        ):
            content = "\n".join(part["text"] for part in content)
        if isinstance(content, str):
            # A template would take "User" for a role of its own, or drop the message.
            return message | {"role": message["role"].strip().lower(), "content": content}
    raise KVPassError(f'{place}: each message must be like {{"role": "user", "content": "Hello"}}.')
