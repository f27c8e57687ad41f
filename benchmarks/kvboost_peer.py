"""kvboost, which runs transformers' own forward. It is installed beside the other peers."""

import importlib
import sys
import time
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.contestants import Generate
from benchmarks.machine import WORK, output_of

_RELEASE = "0.9.0"


class KvBoost(Generate):
    def __init__(self, name: str, source: str, dtype: torch.dtype) -> None:
        self._engine: Any = None
        super().__init__(name, source, dtype)

    def _token_times(self, prompt: list[int], new: int, **settings: Any) -> list[float]:
        if self._engine is None:
            # It takes only text. With this in the tokenizer's place it gets the ids that the others get.
            ids_as_they_are = SimpleNamespace(
                encode=lambda ids, **_: ids, decode=lambda ids, **_: "", eos_token_id=None
            )
            self._engine = _module().KVBoost(self.model, ids_as_they_are, max_cache_bytes=2 << 30)
        times: list[float] = []
        self._engine.generate(prompt, new, on_token=lambda _: times.append(time.perf_counter()))
        return times


def _module() -> Any:
    if not (folder := WORK / f"kvboost-{_RELEASE}").exists():
        pip = sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder
        output_of(*pip, f"kvboost=={_RELEASE}")
    sys.path.append(str(folder))
    return importlib.import_module("kvboost")
