"""Errors, in OpenAI's form."""

import logging
import traceback
from typing import Any

from kvpass.errors import KVPassError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
_log = logging.getLogger(__name__)


class Refusal(KVPassError):
    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, KVPassError):
        return Refusal(str(error))
    # Without its message, which could quote a prompt, and another client's if a whole step has failed.
    _log.error(
        "A request failed with %s:\n%s",
        type(error).__name__,
        "".join(traceback.format_tb(error.__traceback__)),
    )
    return Refusal(f"The server failed with {type(error).__name__}. Its log says where.", status=500)
