"""The flags that say how replies are generated."""

import functools
import math
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from kvpass.errors import KVPassError

_flag = functools.partial(typer.Option, rich_help_panel="Decoding")


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: Annotated[
        int, _flag("--max-new-tokens", "--max-tokens", min=1, metavar="count", help="For each reply.")
    ] = 512
    temperature: Annotated[
        float | None, _flag(min=0, metavar="number", help="0 is greedy. By default the model's own.")
    ] = None
    top_k: Annotated[int | None, _flag(min=0, metavar="count", help="Sample from so many tokens.")] = None
    top_p: Annotated[
        float | None, _flag(min=0, max=1, metavar="share", help="Sample from this much probability.")
    ] = None
    seed: Annotated[int | None, _flag(metavar="number", help="Makes sampling repeat.")] = None
    stop: Annotated[
        list[str] | None, _flag(metavar="text", help="End a reply before this. May be repeated.")
    ] = None

    def __post_init__(self) -> None:
        if not all(math.isfinite(value or 0) for value in (self.temperature, self.top_p)):
            raise KVPassError("--temperature and --top-p must be finite numbers.")
        if not 0 <= (self.seed or 0) < 2**64:
            raise KVPassError(f"--seed {self.seed} is out of range. Give a number from 0 to 2^64 - 1.")

    @property
    def settings(self) -> dict[str, Any]:
        """For `generate`."""
        given = {
            name: value
            for name in ("temperature", "top_k", "top_p")
            if (value := getattr(self, name)) is not None
        }
        plain = {"max_new_tokens": self.max_new_tokens, "num_beams": 1, "num_return_sequences": 1}
        if self.temperature == 0:
            return plain | {"do_sample": False}
        return plain | given | ({"do_sample": True} if given else {})
