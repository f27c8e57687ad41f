"""A digest of all that capture and the passes depend on: everything about a model but its weights' values."""

import inspect
import sys
from enum import Enum
from functools import cache, partial
from pathlib import Path
from types import CodeType
from typing import Any

import torch
import transformers
import xxhash
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from kvpass.transformers_private import PROVENANCE
from kvpass.weights.model_tensors import module_settings, named_tensors
from kvpass.weights.packed_tensor import contents_of

_DEEPEST = 6


def signature_of(model: PreTrainedModel) -> str:
    describe = _Describer()
    parts = [torch.__version__, transformers.__version__, _own_source()]
    for name, module in model.named_modules(remove_duplicate=False):
        parts += [name, describe(type(module)), describe(module_settings(module))]
    first_name: dict[int, str] = {}
    for name, tensor in named_tensors(model, remove_duplicate=False).items():
        parts += [name, first_name.setdefault(id(tensor), name), describe(tensor)]
    return xxhash.xxh3_128_hexdigest("\0".join(parts).encode(errors="backslashreplace"))


class _Describer:
    """Text that is the same for equal settings in any process."""

    def __init__(self) -> None:
        self._shared: dict[int, str] = {}  # classes and configs, which many modules have in common

    def __call__(self, value: Any, depth: int = 0) -> str:
        if value is None or isinstance(value, int | float | str | Enum | torch.dtype | torch.device):
            return repr(value)
        if isinstance(value, Tensor):
            return f"{value.dtype}{tuple(value.shape)}{value.stride()}{contents_of(value).dtype}"
        if isinstance(value, type | PreTrainedConfig):
            if id(value) not in self._shared:
                text = _describe_class(value) if isinstance(value, type) else self(_settings_of(value))
                self._shared[id(value)] = xxhash.xxh3_128_hexdigest(text.encode(errors="backslashreplace"))
            return self._shared[id(value)]
        if depth > _DEEPEST or isinstance(value, nn.Module):
            return type(value).__qualname__
        inner = partial(self, depth=depth + 1)
        if isinstance(value, dict):
            return str(
                sorted((str(key), inner(item)) for key, item in value.items() if key not in PROVENANCE)
            )
        if isinstance(value, list | tuple):
            return str(list(map(inner, value)))
        if isinstance(value, set | frozenset):
            return str(sorted(map(inner, value)))
        if isinstance(value, partial):
            return inner([value.func, value.args, value.keywords])
        if callable(value) and hasattr(value, "__qualname__"):
            return _describe_function(value)
        return self(type(value))


def _settings_of(config: PreTrainedConfig) -> dict[str, Any]:
    # Saving rewrites `dtype`, and training switches `use_cache`. The tensors and the call decide both.
    return {name: value for name, value in vars(config).items() if name not in ("dtype", "use_cache")}


def _describe_class(kind: type) -> str:
    # Source files catch edits to helper functions; `forward` itself may have been patched at run time.
    files = (getattr(sys.modules.get(base.__module__), "__file__", None) for base in kind.__mro__)
    forward = _describe_function(kind.forward) if issubclass(kind, nn.Module) else ""
    return f"{kind.__module__}.{kind.__qualname__}{[_file_digest(file) for file in files if file]}{forward}"


def _describe_function(function: Any) -> str:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{getattr(function, '__qualname__', '')}{_describe_code(code) if code else ''}"


def _describe_code(code: CodeType) -> str:
    numbers = [constant for constant in code.co_consts if isinstance(constant, int | float)]
    return f"{code.co_code.hex()}{code.co_names}{numbers}"


@cache
def _file_digest(path: str) -> str:
    try:
        return xxhash.xxh3_128_hexdigest(Path(path).read_bytes())
    except OSError:
        return ""


@cache
def _own_source() -> str:
    return "".join(_file_digest(str(path)) for path in sorted(Path(__file__).parents[1].rglob("*.py")))
