"""The options shared by `optimize`, `load` and the `torch.compile` backend."""

import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch import nn

from kvpass.errors import KVPassError
from kvpass.kernels.sealed import BITS
from kvpass.sizes import parse_size
from kvpass.weights.rounding import FORMATS

SPECULATION_MODES = ("auto", "off", "self")
_CHOICES: dict[str, tuple[object, ...]] = {
    "weights": (None, *FORMATS),
    "kv": (None, *BITS),
    "reuse": ("prefix", "off", "chunks"),
    "backend": ("auto", "avx512", "avx2", "generic", "torch", "triton", "neon"),
    "strict": (False, True),
    "parallel": (None, "tensor"),
    "cache_codec": (None, "compact"),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a model is run. docs/usage.md describes each option."""

    weights: str | None = None
    kv: str | None = None
    reuse: str = "prefix"
    speculate: str | os.PathLike[str] | nn.Module = "auto"
    cache_memory: int | str | None = None
    cache_dir: str | os.PathLike[str] | None = None
    cache_disk: int | str | None = None
    backend: str = "auto"
    strict: bool = False
    weight_memory: int | str | None = None
    parallel: str | None = None
    recompute: float | None = None
    cache_codec: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
                valid = ", ".join(map(repr, choices))
                raise KVPassError(f"{name}={value!r} is not supported. Valid values: {valid}.")
        object.__setattr__(self, "speculate", _mode_or_draft(self.speculate))
        for name in ("cache_memory", "cache_disk", "weight_memory"):
            if (size := getattr(self, name)) is not None and parse_size(size) is None:
                raise KVPassError(
                    f"{name}={size!r} is not a size. "
                    'Give a positive number of bytes, or a text such as "512MiB" or "2GB".'
                )
        if self.recompute is not None:
            self._check_recompute()
        if self.cache_codec is not None and (self.reuse == "off" or self.parallel):
            other = 'reuse="off"' if self.reuse == "off" else f'parallel="{self.parallel}"'
            raise KVPassError(f"cache_codec does not work with {other}. Leave out one of them.")
        if self.cache_dir is not None:
            if self.reuse == "off":
                raise KVPassError('cache_dir has no use with reuse="off". Leave out one of them.')
            object.__setattr__(self, "cache_dir", _absolute_folder(self.cache_dir))
        elif self.cache_disk is not None:
            raise KVPassError("cache_disk is the size cap of cache_dir, which is not set. Give it a folder.")

    def _check_recompute(self) -> None:
        share = self.recompute
        if isinstance(share, bool) or not isinstance(share, numbers.Real) or not 0 <= float(share) <= 1:
            raise KVPassError(f"recompute={share!r} is not a share. Give a number from 0 to 1, such as 0.15.")
        if self.reuse != "chunks":
            raise KVPassError(
                'recompute is the share of reused chunks to repair. Pass reuse="chunks" with it.'
            )
        object.__setattr__(self, "recompute", float(share))

    def __new__(cls, **options: Any) -> "Options":
        # The generated __init__ would refuse an unknown name without listing the valid ones.
        _check_names(options)
        return super().__new__(cls)


def _mode_or_draft(value: Any) -> str | nn.Module:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, nn.Module) or (isinstance(value, str) and value in SPECULATION_MODES):
        return value
    if isinstance(name, str) and name:
        if os.path.isdir(folder := os.path.expanduser(name)):  # noqa: PTH111, PTH112 (pathlib's own can raise)
            return os.path.abspath(folder)  # noqa: PTH100
        # A bare word is likelier a misspelt mode than a model, and should not start a download.
        if isinstance(value, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
            return name
    raise KVPassError(
        f"speculate={value!r} is not supported. Valid values: {', '.join(map(repr, SPECULATION_MODES))}, "
        "a draft model, its folder, or its name on the hub as 'owner/model'."
    )


def _absolute_folder(folder: Any) -> str:
    """So that it stays the same folder if the process changes its own."""
    name = os.fspath(folder) if isinstance(folder, os.PathLike) else folder
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise KVPassError(
            f"cache_dir={folder!r} is not a path. Give a folder, or None to keep KV off the disk."
        )
    path = os.path.abspath(os.path.expanduser(name))  # noqa: PTH100, PTH111 (pathlib's own can raise)
    if os.path.isfile(path):  # noqa: PTH113
        raise KVPassError(f"cache_dir={name!r} is a file. Give a folder, which need not exist yet.")
    return path


def _check_names(options: Mapping[str, Any]) -> None:
    names = [field.name for field in fields(Options)]
    for name in options:
        if name not in names:
            raise KVPassError(f"There is no option named {name!r}. Valid options: {', '.join(names)}.")
