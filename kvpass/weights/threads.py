"""Runs native calls that release the GIL side by side."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from kvpass.kernels.cpu.threads import usable_cpus

Item = TypeVar("Item")
Result = TypeVar("Result")


def on_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    if len(items) > 1 and (count := min(torch.get_num_threads(), usable_cpus())) > 1:
        # An interpreter that is exiting starts no more.
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(count) as threads:
            return list(threads.map(function, items))
    return list(map(function, items))
