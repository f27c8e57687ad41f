"""Where a checkpoint's files are: in a folder, or in a repository on the hub."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import (
    file_exists,
    hf_hub_download,
    is_offline_mode,
    list_repo_files,
    try_to_load_from_cache,
)
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from kvpass.errors import KVPassError
from kvpass.weights.checkpoints.checkpoint import wrap_errors
from kvpass.weights.checkpoints.mapped_file import DOWNLOAD_AGAIN, check_is_real_file

_REPOSITORY = r"\w[\w.-]*(?:/[\w.-]+)?"
MAX_JSON_BYTES = 64 << 20


@dataclass(frozen=True)
class Source:
    name: str  # a folder or a repository
    is_local: bool
    gguf_file: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False

    @property
    def for_transformers(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def has_any(self, *files: str) -> bool:
        """Without downloading one, and without the network if one was downloaded before."""
        if self.is_local:
            return any(map(self.find, files))
        if any(isinstance(self._cached(file), str) for file in files):
            return True
        with self._wrap_hub_errors(f"{files[0]} could not be fetched from"):
            return any(file_exists(self.name, file, revision=self.revision) for file in files)

    def find(self, file: str) -> Path | None:
        """Downloads it if need be."""
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise KVPassError(f"{self.name} names the file {file!r}, which lies outside it. {DOWNLOAD_AGAIN}")
        if self.is_local:
            return path if os.path.lexists(path := Path(self.name, file)) else None
        with self._wrap_hub_errors(f"{file} could not be fetched from"):
            try:
                return Path(hf_hub_download(self.name, file, revision=self.revision))
            except LocalEntryNotFoundError:
                # The hub did not answer, which says nothing of the file unless the cache knows it is absent.
                if self._cached(file) is None and not is_offline_mode():
                    raise
            except EntryNotFoundError:
                pass
        return None

    def require(self, file: str, remedy: str) -> Path:
        if (path := self.find(file)) is None:
            raise KVPassError(f"{self.name} has no file {file}. {remedy}")
        return path

    def files(self) -> list[str]:
        if self.is_local:
            with wrap_errors(f"{self.name} cannot be read", "Check its permissions."):
                return sorted(path.name for path in Path(self.name).iterdir())
        with self._wrap_hub_errors("No model.safetensors was found in, and no list of files came from,"):
            return list_repo_files(self.name, revision=self.revision)

    def _cached(self, file: str) -> Any:
        with self._wrap_hub_errors(f"{file} could not be fetched from"):
            return try_to_load_from_cache(self.name, file, revision=self.revision)

    def _wrap_hub_errors(self, what: str) -> Any:
        return wrap_errors(
            f"{what} {self.name!r}, which is no folder here and so was looked for on the hub",
            "Check the name, the connection and your login. For a GGUF repository, pass gguf_file=.",
        )


def locate(source: Any, gguf_file: Any, revision: str | None, trust_remote_code: bool) -> Source:
    name = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise KVPassError(
            f"kvpass.load needs a hub id, a folder or a .gguf file, but got {str(source)[:60]!r}. "
            "For a model that is loaded already, call kvpass.optimize."
        )
    if not isinstance(trust_remote_code, bool):
        raise KVPassError(
            f"trust_remote_code={trust_remote_code!r} is not supported. Valid values: False, True."
        )
    if not isinstance(gguf_file, str | os.PathLike | None):
        raise KVPassError(f"gguf_file={gguf_file!r} is not a file's name. Give one, such as 'model.gguf'.")
    gguf_file = gguf_file and os.fspath(gguf_file)
    path = os.path.abspath(os.path.expanduser(name))  # noqa: PTH100, PTH111 (pathlib's own can raise)
    if os.path.isdir(path):  # noqa: PTH112
        return Source(path, True, gguf_file, None, trust_remote_code)
    if os.path.lexists(path):
        return Source(str(Path(path).parent), True, Path(path).name)
    if isinstance(source, str) and (named := re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/(.+\.gguf)", name)):
        if not os.path.isdir(name.partition("/")[0]):  # noqa: PTH112
            return Source(named[1], False, named[2], revision)
    elif isinstance(source, str) and re.fullmatch(_REPOSITORY, name) and not name.endswith(".gguf"):
        return Source(name, False, gguf_file, revision, trust_remote_code)
    raise KVPassError(
        f"There is no file or folder {path}. Check the path, or give a hub id as 'owner/model'."
    )


def read_json(path: Path) -> dict[str, Any]:
    """In any Unicode encoding."""
    check_is_real_file(path)
    with wrap_errors(f"{path} is not a JSON object", "Mend it, or download it again."):
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is larger than {MAX_JSON_BYTES >> 20} MiB")
        if not isinstance(fields := json.loads(path.read_bytes()), dict):
            raise ValueError(f"it holds a {type(fields).__name__}")
    return fields
