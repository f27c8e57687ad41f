"""Bases on disk, so that a later process need not fit one. Any trouble with a file is just a miss."""

import logging
from pathlib import Path

import safetensors.torch

from kvpass.runtime.cache.compact.basis import Basis
from kvpass.system import home

# Of the file, of the payloads that are coded with it, and of the way that it is fitted.
FORMAT_VERSION = 1
MAX_BYTES = 8 << 30

_log = logging.getLogger(__name__)


def load(fingerprint: bytes, channels: int) -> Basis | None:
    path = _path(fingerprint)
    try:
        with safetensors.safe_open(path, "pt") as file:
            named, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
        own = [named.pop(name) for name in ("means", "steps", "order")]
        basis = Basis(own[0], own[1], [named[f"components.{group}"] for group in range(len(named))], own[2])
        if metadata != _metadata(fingerprint, basis) or len(basis.means) != channels:
            return None
    except (OSError, KeyError, TypeError, safetensors.SafetensorError) as error:
        _log.debug("No basis from %s: %s", path, error)
        return None
    home.mark_used(path)
    return basis


def store(fingerprint: bytes, basis: Basis) -> None:
    try:
        contents = safetensors.torch.save(basis.tensors, _metadata(fingerprint, basis))
        home.store(_path(fingerprint), [contents], max_bytes=max(MAX_BYTES, len(contents)))
    except OSError as error:
        _log.warning("kvpass could not store its basis, so the next process will fit one again: %s", error)


def _path(fingerprint: bytes) -> Path:
    return home.folder("bases") / f"{fingerprint.hex()}.safetensors"


def _metadata(fingerprint: bytes, basis: Basis) -> dict[str, str]:
    return {"version": str(FORMAT_VERSION), "fingerprint": fingerprint.hex(), "xxh3_128": basis.digest.hex()}
