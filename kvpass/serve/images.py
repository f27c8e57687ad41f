"""The images in a request. They come in it, as the server fetches nothing."""

import base64
import binascii
from collections.abc import Sequence

from kvpass.errors import KVPassError
from kvpass.serve.bodies import Message
from kvpass.text.image_files import check_count, check_size


def image_files(messages: Sequence[Message]) -> list[tuple[str, bytes]]:
    """With a name for errors."""
    urls = [url for message in messages for url in message.images]
    check_count(len(urls))
    return [(name := f"Image {number}", _data_in(url, name)) for number, url in enumerate(urls, 1)]


def _data_in(url: str, name: str) -> bytes:
    head, _, data = url.partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise KVPassError(
            f"{name} is no data URL, and this server fetches nothing. Send data:image/png;base64,..."
        )
    check_size(name, len(data) * 3 // 4 - 2)
    try:
        return base64.b64decode(data.replace("\n", "").replace("\r", ""), validate=True)
    except (binascii.Error, ValueError):
        raise KVPassError(f"{name} is not valid base64. Encode the file's bytes again.") from None
