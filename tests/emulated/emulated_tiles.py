"""The emulated tiles of the calling thread. It needs the emulated build, but not torch."""

import ctypes
import struct
from typing import NamedTuple

import kvpass.kernels.cpu._native as native

BF16, SIGNED, UNSIGNED = range(3)
library = ctypes.CDLL(native.__file__)


class Counts(NamedTuple):
    loads: int
    stores: int
    multiplies: int


def take_counts():
    """Of all threads, since the last call."""
    counts = (ctypes.c_int64 * 3)()
    library.tiles_take_counts(counts)
    return Counts(*counts)


def config_of(*shapes, palette=1):
    """A shape is a tile's rows, and the bytes in each."""
    rows, row_bytes = zip(*shapes, *[(0, 0)] * (16 - len(shapes)), strict=True)
    return struct.pack("<B15x16H16B", palette, *row_bytes, *rows)


def loaded_config():
    config = ctypes.create_string_buffer(64)
    library.tiles_store_config(config)
    return config.raw
