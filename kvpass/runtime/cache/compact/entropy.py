"""Whole numbers to bytes and back. Rows that vary much come first, and get more bits.

Huffman coding spends at least a bit on each byte, so rows that vary little put two or four codes in one.
"""

import struct
import zlib

import numpy as np

# Each band's bits a code, and the root mean square from which a row needs as many.
_BANDS = ((8, 2.5), (4, 0.5), (2, 0.0))
_HEADER = struct.Struct("<3I")  # the rows in each band
_OUTLIER = np.dtype("<i4")
LARGEST_CODE = 1 << 24


class Damaged(Exception):
    pass


def max_bytes(codes: int) -> int:
    """Of any payload."""
    return 1024 + 6 * codes


def encode(codes: np.ndarray) -> bytes:
    """`codes` is [rows, a multiple of 4], of whole numbers up to LARGEST_CODE."""
    sizes = np.sqrt(np.square(codes).mean(1))
    ends = [int((sizes >= least).sum()) for _, least in _BANDS]
    bands = np.split(codes, ends[:-1])
    # The tables follow the data, and start afresh every few thousand bytes.
    coder = zlib.compressobj(wbits=-15, strategy=zlib.Z_HUFFMAN_ONLY)
    parts, outliers = [_HEADER.pack(*map(len, bands))], []
    for (bits, _), band in zip(_BANDS, bands, strict=True):
        middle = 1 << bits - 1
        is_outlier = np.abs(band) >= middle
        outliers.append(band[is_outlier].astype(_OUTLIER))
        fields = np.where(is_outlier, 0, band + middle).astype(np.uint8).reshape(-1, 8 // bits)
        packed = np.bitwise_or.reduce([field << place * bits for place, field in enumerate(fields.T)])
        parts += coder.compress(packed.tobytes()), coder.flush(zlib.Z_BLOCK)
    return b"".join([*parts, coder.compress(np.concatenate(outliers).tobytes()), coder.flush()])


def decode(payload: bytes, rows: int, columns: int) -> np.ndarray:
    """As 16-bit integers, unless one needs more."""
    try:
        counts = _HEADER.unpack_from(payload)
        data = zlib.decompressobj(wbits=-15).decompress(payload[_HEADER.size :], max_bytes(rows * columns))
    except (struct.error, zlib.error) as error:
        raise Damaged from error
    sizes = [count * columns * bits // 8 for (bits, _), count in zip(_BANDS, counts, strict=True)]
    if sum(counts) != rows or len(data) < sum(sizes):
        raise Damaged
    *bands, outliers = np.split(np.frombuffer(data, np.uint8), np.cumsum(sizes))
    narrow = np.concatenate(
        [table.take(band).view(np.int8) for table, band in zip(_TABLES, bands, strict=True)]
    )
    places = np.flatnonzero(narrow == _MARK)
    if len(outliers) != len(places) * _OUTLIER.itemsize:
        raise Damaged
    wide = outliers.view(_OUTLIER)
    codes = narrow.astype(np.int16 if np.array_equal(wide.astype(np.int16), wide) else np.int32)
    codes[places] = wide
    return codes.reshape(rows, columns)


_MARK = -128  # of an outlier


def _table(bits: int) -> np.ndarray:
    """Each byte's codes, side by side in one element."""
    fields = np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    codes = np.where(fields == 0, _MARK, fields - (1 << bits - 1))
    return codes.astype(np.int8).view(f"i{8 // bits}")[:, 0]


_TABLES = [_table(bits) for bits, _ in _BANDS]
