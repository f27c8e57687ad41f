"""Passed checks, so that a later process need not run them. See docs/reference/formats.md."""

import json
import logging
from collections.abc import Callable

import xxhash

from kvpass.runtime.parallel.ranks import Ranks
from kvpass.system import home

MAX_FILES = 512

_log = logging.getLogger(__name__)


def cached_check(check: Callable[[], bool], subject: list[bytes], ranks: Ranks) -> bool:
    """What the check returns, if it does not raise. `subject` is all that this depends on."""
    key = xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_128_digest, subject)))
    path = home.folder("checks") / f"{key}.check"
    texts = {json.dumps({"version": 1, "key": key, "result": r}).encode(): r for r in (False, True)}
    try:
        with path.open("rb") as file:
            result = texts.get(file.read(256))
    except OSError:
        result = None
    if ranks.least("looking for a passed check", int(result is not None)):
        home.mark_used(path)
        return bool(result)
    result = check()
    try:
        home.store(path, [text for text, r in texts.items() if r == result], max_files=MAX_FILES)
    except OSError as error:
        _log.debug("The check was not stored in %s: %s", path, error)
    return result
