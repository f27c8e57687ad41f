"""From bytes to a body. A parser holds the GIL until it is done, so what it would build is counted first."""

import json
import re
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError
from pydantic_core import from_json

from kvpass.serve.bodies import Addressed
from kvpass.serve.refusal import Refusal

MAX_VALUES, DEEPEST = 1 << 18, 100
_MEMBER = re.compile(r"\[|^(Tool|SomeTools|[A-Z][a-z]+Choice|str)$")
Kind = TypeVar("Kind", bound=Addressed)


class JsonReader:
    """For one request: all that it reads counts towards one limit."""

    def __init__(self, context: int) -> None:
        self._limit = max(MAX_VALUES, 2 * context)
        self._count = 0

    def read(self, text: str, param: str | None = None, counts_numbers: bool = True) -> Any:
        """Raises ValueError if it is not JSON."""
        count, depth = _measure(data := text.encode(), counts_numbers)
        self._count += count
        if self._count > self._limit:
            excess = f"{self._count} JSON values, and the limit is {self._limit}"
            raise Refusal(
                f"The request has {excess}. Send fewer messages, or smaller tools.", param, "too_many_values"
            )
        if depth > DEEPEST:
            raise Refusal(
                f"The JSON is {depth} levels deep, and the limit is {DEEPEST}. Flatten it.", param, "too_deep"
            )
        # Unlike Python's reader, it refuses lone surrogates. Its cache would keep other clients' strings.
        return from_json(data, allow_inf_nan=False, cache_strings=False)


def _measure(data: bytes, counts_numbers: bool) -> tuple[int, int]:
    """About how many values it has, and how deep they lie."""
    codes = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quotes = codes == ord('"')
    outside = codes[~np.logical_xor.accumulate(quotes)]
    opens, closes = ((outside == one) | (outside == other) for one, other in (b"[{", b"]}"))
    depth = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32).max(initial=0)
    others = np.count_nonzero(outside == ord(",")) if counts_numbers else np.count_nonzero(quotes) // 2
    return int(np.count_nonzero(opens) + others), int(depth)


def parse(kind: type[Kind], data: bytes, context: int) -> Kind:
    try:
        text = data.decode(json.detect_encoding(data))
        given = JsonReader(context).read(text, counts_numbers=not kind.HAS_TOKEN_IDS)
    except (ValueError, TypeError) as error:
        raise Refusal(f"The body is not JSON: {error}.") from None
    if not isinstance(given, dict):
        raise Refusal("The body must be a JSON object.")
    for name in ("messages", "input"):
        if isinstance(messages := given.get(name), list) and len(messages) > context:
            excess = (
                f"{len(messages)} messages, and the limit is {context}, one for each token of the context"
            )
            raise Refusal(f"The request has {excess}. Send fewer.", name, "context_length_exceeded")
    return validated(kind, given)


def validated(kind: type[Kind], given: dict[str, Any]) -> Kind:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        errors = error.errors(include_input=False)
    # Of a union's members, the one that the value came closest to.
    first = max((e for e in errors if e["loc"][:1] == errors[0]["loc"][:1]), key=lambda e: len(e["loc"]))
    # A union's members are named in the path, and mean nothing to a client.
    param = ".".join(str(part)[:80] for part in first["loc"] if not _MEMBER.search(str(part)))
    if first["type"] in ("extra_forbidden", "none_required"):
        raise Refusal(f"This server does not support {param}. Leave it out.", param, "unsupported_parameter")
    raise Refusal(
        f"{param or 'The body'}: {first['msg'].removeprefix('Value error, ')}.",
        param or None,
        "invalid_value",
    )
