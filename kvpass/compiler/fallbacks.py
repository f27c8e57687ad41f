"""The record of what did not run on kvpass's kernels."""

import inspect
import traceback
import warnings

from kvpass.errors import FallbackWarning, Unsupported
from kvpass.system import debug

# Reasons name the arguments of calls, which callers may make up without end.
_MAX_KEPT = 100
_LIBRARIES = ("kvpass", "torch", "transformers", "contextlib")


class Fallbacks:
    """Warns once for each reason, or raises every time if strict."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._warned: set[str] = set()
        self.of_calls: list[str] = []

    def add(self, record: list[str], cause: Unsupported | str, consequence: str) -> None:
        """Keeps "`cause`, so `consequence`", with the cause's part and remedy if it has them."""
        known = cause if isinstance(cause, Unsupported) else Unsupported(cause)
        unserved = f"{known.part} is not served" if known.part else ""
        reason = f"{known}, so {unserved + ' and ' if unserved else ''}{consequence}"
        remedy = f". {known.remedy.removesuffix('.')}" if known.remedy else ""
        if reason + remedy not in record and len(record) < _MAX_KEPT:
            record.append(reason + remedy)
        is_new = reason not in self._warned and len(self._warned) < _MAX_KEPT
        if (self._strict or is_new) and debug.enabled("fallbacks"):
            debug.show("fallback", _details(reason, known))
        if self._strict:
            stop = f"kvpass cannot go on with strict=True: {known}{', so ' + unserved if unserved else ''}"
            raise Unsupported(f"{stop}. With strict=False, {consequence}{remedy}.") from None
        if is_new:
            self._warned.add(reason)
            warnings.warn(f"kvpass: {reason}{remedy}.", FallbackWarning, stacklevel=_user_stacklevel())


def _details(reason: str, cause: Unsupported) -> str:
    raised_at = "".join(traceback.format_exception(cause)) if cause.__traceback__ else None
    return "\n".join(filter(None, (reason, cause.detail, raised_at)))


def _user_stacklevel() -> int:
    """Python shows a warning once for each line that it points at, so it must point at the user's."""
    level, frame = 1, inspect.currentframe()
    while frame and (frame := frame.f_back):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            break
        level += 1
    return level
