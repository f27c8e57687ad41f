"""Runs native calls that release the GIL side by side."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


def on_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if len(items) > 1:
        # An interpreter that is exiting starts no more.
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(torch.get_num_threads()) as threads:
            return list(threads.map(function, items))
    return list(map(function, items))
