"""How much a server takes on. The command line reads the defaults, so this imports nothing."""

from dataclasses import dataclass

IMAGE_BODY_BYTES = 48 << 20  # holds the largest image, in base64


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 4 << 20
    context: int | None = None  # a prompt's tokens and its reply's; None is all that model and cache allow
    running: int = 32  # choices in one step
    queue: int = 256  # choices beyond those
    body_seconds: float = 60.0  # without it, a client that stalls would hold up a shutdown for good
