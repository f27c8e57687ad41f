"""One block as a file. docs/reference/formats.md has the format."""

import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.cache.prefix import TOKEN_BYTES, Prefix, Tokens, count_tokens

FORMAT_VERSION = 1
_MAGIC = b"KVPASSKV"
# The magic, the version, the count of tokens, the payload's bytes, and the parent's digest.
_HEADER = struct.Struct("<8sIIQ16s")
_CHECKSUM_BYTES = 16


class UnusableFile(Exception):
    """The message says what is wrong with it."""


def size_of(tokens: Tokens, payload_bytes: int) -> int:
    return _HEADER.size + len(tokens) + payload_bytes + _CHECKSUM_BYTES


def write(file: BinaryIO, parent: Prefix, tokens: Tokens, payload: np.ndarray) -> None:
    head = _head(parent, tokens, len(payload))
    file.writelines([head, payload.data, _checksum(head, payload)])


def read(path: Path, parent: Prefix, tokens: Tokens, payload_bytes: int) -> np.ndarray:
    """Every size comes from the caller, and none from the file."""
    head, payload = _head(parent, tokens, payload_bytes), np.empty(payload_bytes, np.uint8)
    with path.open("rb") as file:
        found = file.read(len(head))
        if found != head:
            _count_in(found)
            raise UnusableFile("is damaged, or holds another text")
        if file.readinto(payload.data) < payload_bytes or file.read(_CHECKSUM_BYTES + 1) != _checksum(
            head, payload
        ):
            raise UnusableFile("is damaged")
    return payload


def peek_size(path: Path, tokens: Tokens, max_bytes: int) -> int:
    """Of the payload, by the file's own size. Only `read` checks that."""
    return min(max(0, path.stat().st_size - size_of(tokens, 0)), max_bytes)


def peek_tokens(path: Path) -> Tokens:
    """What the file claims to hold. Only `read` checks that."""
    with path.open("rb", buffering=0) as file:
        head = file.read(_HEADER.size + BLOCK_SIZE * TOKEN_BYTES)
    return head[_HEADER.size :][: _count_in(head) * TOKEN_BYTES]


def _head(parent: Prefix, tokens: Tokens, payload_bytes: int) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, count_tokens(tokens), payload_bytes, parent.digest) + tokens


def _count_in(head: bytes) -> int:
    if len(head) < _HEADER.size or not head.startswith(_MAGIC):
        raise UnusableFile("is damaged")
    _, version, count, *_ = _HEADER.unpack_from(head)
    if version != FORMAT_VERSION:
        raise UnusableFile(f"has format version {version}, and this kvpass reads version {FORMAT_VERSION}")
    if not 0 < count <= min(BLOCK_SIZE, (len(head) - _HEADER.size) // TOKEN_BYTES):
        raise UnusableFile("is damaged")
    return count


def _checksum(head: bytes, payload: np.ndarray) -> bytes:
    state = xxhash.xxh3_128(head)
    state.update(payload.data)
    return state.digest()
