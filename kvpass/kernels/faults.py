"""What becomes of a GPU kernel that does not compile, launch or agree with its reference."""

import logging
from collections.abc import Callable

from kvpass.errors import Unsupported

_REMEDY = "Please report it, with the output of `kvpass doctor --device cuda`."
_log = logging.getLogger(__name__)


class Faults:
    """Those of one model's programs. Until someone listens, a fault raises Unsupported."""

    def __init__(self, listener: Callable[[Unsupported, str], None] | None = None) -> None:
        self.listener = listener  # takes a cause and its consequence, and may raise
        self.has_any = False

    def add(self, what: str, consequence: str, error: Exception | None = None) -> None:
        """The caller goes on without the kernel if this returns. The listener hears of the first alone."""
        cause = Unsupported(what, remedy=_REMEDY, detail=repr(error) if error else None)
        if self.listener is None:
            raise cause from error
        if self.has_any:
            _log.debug("kvpass: %s, so %s.", what, consequence)
        else:
            self.listener(cause, consequence)
        self.has_any = True
