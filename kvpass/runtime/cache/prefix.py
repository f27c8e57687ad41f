"""Names for texts. A block is found by the name of the text that ends with it."""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

import xxhash

from kvpass.kernels.step import BLOCK_SIZE

TOKEN_BYTES = 4
# A block's tokens, or fewer, as little-endian uint32.
Tokens = bytes
# The caller's own is a text, so that none equals one that `refined` has made.
Salt = str | bytes | None


class Prefix(NamedTuple):
    """A model, a salt and the tokens so far."""

    address: bytes  # xxh3-128: where to look
    digest: bytes  # BLAKE2b: xxhash can be made to collide, so what is found must match this too

    @staticmethod
    def empty(fingerprint: bytes, salt: Salt) -> "Prefix":
        return Prefix(fingerprint, fingerprint).then(_mark(salt))

    def then(self, tokens: Tokens) -> "Prefix":
        return Prefix(
            xxhash.xxh3_128_digest(self.address + tokens),
            hashlib.blake2b(self.digest + tokens, digest_size=16).digest(),
        )


def refined(salt: Salt, cause: bytes | memoryview) -> bytes:
    """The salt for KV that depends on something beside its token ids."""
    return hashlib.blake2b(cause, key=hashlib.blake2b(_mark(salt)).digest(), digest_size=32).digest()


def _mark(salt: Salt) -> bytes:
    if isinstance(salt, str):
        return b"=" + salt.encode(errors="surrogatepass")
    return b"" if salt is None else b"#" + salt


def block_tokens(tokens: Sequence[int], index: int, end: int | None = None) -> Tokens:
    """The tokens that fall in a sequence's block of this index, and before the position `end`."""
    start, stop = index * BLOCK_SIZE, (index + 1) * BLOCK_SIZE
    run = tokens[start : stop if end is None else min(stop, end)]
    return struct.pack(f"<{len(run)}I", *run)


def count_tokens(tokens: Tokens) -> int:
    return len(tokens) // TOKEN_BYTES


def common_tokens(first: Tokens, second: Tokens) -> int:
    """How many tokens the two begin with alike."""
    length = min(len(first), len(second))
    difference = int.from_bytes(first[:length], "big") ^ int.from_bytes(second[:length], "big")
    return (8 * length - difference.bit_length()) // (8 * TOKEN_BYTES)
