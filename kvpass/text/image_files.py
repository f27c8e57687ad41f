"""From an image's file to its pixels, within limits that are checked before anything is decoded."""

import io
from collections.abc import Sequence
from typing import Any

from kvpass.errors import KVPassError
from kvpass.system.sizes import format_size

MAX_IMAGES, MAX_BYTES = 16, 32 << 20
MAX_PIXELS = 64_000_000  # of all of a prompt's images together
MAX_ASPECT = 200  # some processors scale the short side up, and crop only then
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")


def check_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise KVPassError(
            f"There are {count} images, and the limit is {MAX_IMAGES} for a prompt. Give fewer."
        )


def check_size(name: str, size: int) -> None:
    if size > MAX_BYTES:
        raise KVPassError(f"{name} is larger than the limit of {format_size(MAX_BYTES)}. Scale it down.")


def decode_images(files: Sequence[tuple[str, bytes]], earlier: Sequence[Any] = ()) -> list[Any]:
    """Each has a name for errors. They come back upright and in RGB, as from transformers' own loader."""
    try:
        from PIL import Image  # it is optional
    except ImportError:
        raise KVPassError("Images need Pillow. Run: pip install 'kvpass[images]'") from None
    from transformers.image_utils import load_image

    check_count(len(earlier) + len(files))
    too_many = f"takes the prompt past its limit of {MAX_PIXELS:,} pixels. Scale the images down."
    opened, pixels = [], sum(image.width * image.height for image in earlier)
    for name, data in files:
        check_size(name, len(data))
        try:
            opened.append(image := Image.open(io.BytesIO(data), formats=_FORMATS))
        except Image.DecompressionBombError:
            raise KVPassError(f"{name} {too_many}") from None
        except Exception:  # Pillow's readers raise all kinds
            raise KVPassError(
                f"{name} is not an image. Give a file of one of these kinds: {', '.join(_FORMATS)}."
            ) from None
        if (pixels := pixels + image.width * image.height) > MAX_PIXELS:
            raise KVPassError(f"{name}, of {image.width} by {image.height}, {too_many}")
        if max(image.size) > MAX_ASPECT * min(image.size):
            raise KVPassError(f"{name} is over {MAX_ASPECT} times as long as it is wide. Crop it.")
    images = []
    for (name, _), image in zip(files, opened, strict=True):
        try:
            images.append(load_image(image))
        except Exception as error:
            raise KVPassError(f"{name} is damaged ({str(error)[:200]}). Save it again.") from None
    return images
