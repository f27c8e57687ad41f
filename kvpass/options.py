"""The options shared by `optimize` and the `torch.compile` backend."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from kvpass.errors import KVPassError
from kvpass.sizes import parse_size

_CHOICES: dict[str, tuple[object, ...]] = {
    "weights": (None,),
    "kv": (None,),
    "reuse": ("off",),
    "speculate": ("off",),
    "backend": ("auto", "avx512", "avx2", "generic", "torch"),
    "strict": (False, True),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a model is run. docs/usage.md describes each option."""

    weights: str | None = None
    kv: str | None = None
    reuse: str = "off"
    speculate: str = "off"
    cache_memory: int | str | None = None
    backend: str = "auto"
    strict: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
                valid = ", ".join(map(repr, choices))
                raise KVPassError(f"{name}={value!r} is not supported. Valid values: {valid}.")
        if self.cache_memory is not None and parse_size(self.cache_memory) is None:
            raise KVPassError(
                f"cache_memory={self.cache_memory!r} is not a size. "
                'Give a positive number of bytes, or a text such as "512MiB" or "2GB".'
            )

    def __new__(cls, **options: Any) -> "Options":
        # The generated __init__ would refuse an unknown name without listing the valid ones.
        _check_names(options)
        return super().__new__(cls)


def _check_names(options: Mapping[str, Any]) -> None:
    names = [field.name for field in fields(Options)]
    for name in options:
        if name not in names:
            raise KVPassError(f"There is no option named {name!r}. Valid options: {', '.join(names)}.")
