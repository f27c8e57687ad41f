"""What kvpass raises and warns. Every layer may import this."""

# A tokenizer that `load` returns in place of a processor has the cause in this attribute.
NO_PROCESSOR = "kvpass_no_processor"


class KVPassError(Exception):
    """The base of every error that kvpass raises on purpose."""


class Unsupported(KVPassError):
    """kvpass cannot serve this model or call. The original code runs instead, unless `strict=True`.

    Its text is the cause, as a clause in the user's words. Names of ops and passes, and Python's errors,
    belong in `detail`, which only the debug output shows. `remedy` is a sentence that says what to do, and
    `part` is the module that is not served. The compiler fills in those two where they are left out.
    """

    def __init__(
        self,
        cause: str = "",
        *,
        remedy: str | None = None,
        part: str | None = None,
        detail: str | None = None,
    ) -> None:
        super().__init__(cause)
        self.remedy, self.part, self.detail = remedy, part, detail


class OutOfRoom(KVPassError):
    """The requests' KV does not fit in `cache_memory` together."""


class FallbackWarning(UserWarning):
    """Something runs on the original code, or on torch, instead of kvpass's kernels."""
