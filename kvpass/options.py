"""The options shared by `optimize`, `load`, the `torch.compile` backend and the command line."""

from __future__ import annotations

import numbers
import os
import re
import sys
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from kvpass.errors import KVPassError
from kvpass.system.sizes import parse_size

if TYPE_CHECKING:
    from torch import nn

SPECULATION_MODES = ("auto", "ngram", "off", "self")
_BACKENDS = ("amx", "avx512", "avx2", "generic", "torch", "triton", "neon")


def _option(default: object, takes: str | tuple[object, ...], does: str) -> Any:
    """`takes` is the other valid values, or a word for all of them. The command line shows both."""
    shown = {"choices": (default, *takes)} if isinstance(takes, tuple) else {"kind": takes}
    return field(default=default, metadata={"help": does, **shown})


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a model is run. docs/reference/options.md describes each option."""

    weights: str | None = _option(None, ("int8", "int4"), "Round the weights. Lossy.")
    kv: str | None = _option(None, ("int8", "int4", "int3", "int2"), "Quantise the KV cache. Lossy.")
    reuse: str = _option("prefix", ("off", "chunks"), "What KV is reused. Chunks are approximate.")
    speculate: str | os.PathLike[str] | nn.Module = _option(
        "auto", "auto|ngram|off|self|model", "What drafts tokens. Replies stay the same."
    )
    cache_memory: int | str | None = _option(
        None, "size", "For KV, such as 2GiB. By default half of what is free."
    )
    cache_dir: str | os.PathLike[str] | None = _option(
        None, "folder", "Keep KV, and so prompts, on disk there."
    )
    cache_disk: int | str | None = _option(None, "size", "That folder's cap. By default 10GiB.")
    backend: str = _option("auto", _BACKENDS, "The kernels to run.")
    strict: bool = _option(False, (True,), "Fail instead of falling back to the original code.")
    weight_memory: int | str | None = _option(None, "size", "Stream the weights that do not fit in this.")
    parallel: str | None = _option(None, ("tensor",), "Run one model on all the ranks of a job.")
    recompute: float | None = _option(
        None, "share", "How much of reused chunks is repaired. By default as much as they need."
    )
    cache_codec: str | None = _option(None, ("compact",), "Compress idle KV about 12 times. Lossy.")

    def __post_init__(self) -> None:
        for option in fields(self):
            name, value, choices = option.name, getattr(self, option.name), option.metadata.get("choices")
            if choices and not any(isinstance(value, type(choice)) and value == choice for choice in choices):
                valid = _backends_here() if name == "backend" else ", ".join(map(repr, choices))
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

    def __new__(cls, **options: Any) -> Options:
        # The generated __init__ would refuse an unknown name without listing the valid ones.
        names = [option.name for option in fields(Options)]
        if unknown := [name for name in options if name not in names]:
            raise KVPassError(f"There is no option named {unknown[0]!r}. Valid options: {', '.join(names)}.")
        return super().__new__(cls)


def _backends_here() -> str:
    from kvpass.kernels.selection import offered_backends  # it imports torch

    return offered_backends()


def _mode_or_draft(value: Any) -> str | nn.Module:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    is_model = "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)
    if is_model or (isinstance(value, str) and value in SPECULATION_MODES):
        return value
    if isinstance(name, str) and name:
        if os.path.exists(path := os.path.expanduser(name)):  # noqa: PTH110, PTH111 (pathlib's own can raise)
            return os.path.abspath(path)  # noqa: PTH100
        # A bare word is likelier a misspelt mode than a model, and should not start a download.
        if isinstance(value, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
            return name
    raise KVPassError(
        f"speculate={value!r} is not supported. Valid values: {', '.join(map(repr, SPECULATION_MODES))}, "
        "a draft model, its folder or .gguf file, or its name on the hub as 'owner/model'."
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
