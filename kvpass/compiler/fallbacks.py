"""The record of what did not run on kvpass's kernels."""

import inspect
import warnings

from kvpass.errors import FallbackWarning, Unsupported

# Reasons name the arguments of calls, which callers may make up without end.
_MAX_KEPT = 100


class Fallbacks:
    """Warns once for each reason, or raises every time if strict."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._warned: set[str] = set()
        self.of_model: list[str] = []  # replaced when the model is compiled again
        self.of_calls: list[str] = []

    def add(self, record: list[str], cause: Unsupported | str, consequence: str) -> None:
        reason = f"{cause}, so {consequence}"
        if reason not in record and len(record) < _MAX_KEPT:
            record.append(reason)
        if self._strict:
            error = Unsupported(
                f"kvpass cannot go on with strict=True: {cause}. With strict=False, {consequence}."
            )
            raise error from (cause if isinstance(cause, Unsupported) else None)
        if reason not in self._warned and len(self._warned) < _MAX_KEPT:
            self._warned.add(reason)
            warnings.warn(f"kvpass: {reason}.", FallbackWarning, stacklevel=_user_stacklevel())


def _user_stacklevel() -> int:
    """Python shows a warning once for each line that it points at, so it must point at the user's."""
    level, frame = 1, inspect.currentframe()
    while frame and (frame := frame.f_back):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("kvpass", "torch", "transformers"):
            break
        level += 1
    return level
