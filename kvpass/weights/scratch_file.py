"""A file with no name, for weights that have to leave memory and are in no other file."""

import shutil
import tempfile
from collections.abc import Iterable
from itertools import accumulate

from kvpass.errors import KVPassError
from kvpass.kernels.packed import round_up
from kvpass.system import home
from kvpass.system.sizes import format_size
from kvpass.weights.weight_file import WeightFile

ALIGNMENT = 64


def aligned_offsets(sizes: Iterable[int]) -> list[int]:
    """Of each matrix in a file, and then the end."""
    return list(accumulate((round_up(size, ALIGNMENT) for size in sizes), initial=0))


def scratch_file(parts: Iterable[bytes | memoryview], size: int) -> WeightFile:
    """The system deletes it with its last user, even after a crash."""
    # Not in the folder for temporary files, which often lies in memory.
    folder = home.folder("weights")
    try:
        if size > (free := shutil.disk_usage(home.made(folder)).free):
            raise OSError(f"only {format_size(free)} is free")
        with tempfile.TemporaryFile(dir=folder) as file:
            file.writelines(parts)
            file.flush()
            return WeightFile(file, f"a scratch file in {folder}")
    except OSError as error:
        raise KVPassError(
            f"{format_size(size)} of weights could not be written to {folder}: {error.strerror or error}. "
            "Make room there, or set KVPASS_HOME to a folder on another disk."
        ) from error
