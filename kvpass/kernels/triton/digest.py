"""Digests of memory on a GPU, which read it once and copy nothing. They only have to show a change.

A digest is the sum of each word, mixed with its place as SplitMix64 mixes. No change of one word can cancel.
"""

import logging
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvpass.kernels.triton.launch import Launch, tiles_of
from kvpass.kernels.triton.primitives import loop_end, sum_of
from kvpass.kernels.triton.target import target_of
from kvpass.upstream.torch_private import is_out_of_memory

_RUN, _PROGRAMS = 4096, 512  # words at a time, and programs that share a tensor
_MAX_TENSORS = (1 << 16) - 1  # a grid's second dimension
_WORDS_ON_TORCH = 1 << 22
_log = logging.getLogger(__name__)
_has_kernel: dict[torch.device, bool] = {}


def digests(runs: Sequence[Tensor]) -> list[int]:
    """Of flat tensors of bytes, all on one device. torch gives the same where the kernel fails."""
    device = runs[0].device
    try:
        if device not in _has_kernel:
            known = (torch.arange(16 * _RUN + 24, device=device) * 37 % 251).to(torch.uint8)
            trial = known, known[1:100]
            _has_kernel[device] = _by_kernel(trial) == _by_torch(trial)
        if _has_kernel[device]:
            return _by_kernel(runs)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        _log.debug("Weights are hashed by torch: %s", error)
        _has_kernel[device] = False
    return _by_torch(runs)


def _by_kernel(runs: Sequence[Tensor]) -> list[int]:
    device = runs[0].device
    out, target = torch.zeros(len(runs), dtype=torch.int64, device=device), target_of(device, False)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        for launch in launches_for(out, runs):
            launch.run(target)
    return out.tolist()


def launches_for(out: Tensor, runs: Sequence[Tensor]) -> list[Launch]:
    """A launch takes many tensors, as it costs more than reading a small one."""
    launches = []
    for size, word in ((8, tl.int64), (1, tl.uint8)):
        own = [(i, run.data_ptr(), len(run) // size) for i, run in enumerate(runs) if _word_size(run) == size]
        for part in (own[at : at + _MAX_TENSORS] for at in range(0, len(own), _MAX_TENSORS)):
            grid = min(_PROGRAMS, tiles_of(max(count for *_, count in part), _RUN)), len(part)
            table = torch.tensor(part, dtype=torch.int64, device=out.device)
            launches.append(Launch(_digest, grid, out, table, word, _RUN, num_warps=8))
    return launches


def _word_size(run: Tensor) -> int:
    return 1 if (run.storage_offset() | run.data_ptr() | len(run)) % 8 else 8


def _by_torch(runs: Sequence[Tensor]) -> list[int]:
    def shifted(x: Tensor, bits: int) -> Tensor:  # torch has no unsigned shift
        return x ^ (x >> bits & (1 << 64 - bits) - 1)

    totals = torch.zeros(len(runs), dtype=torch.int64, device=runs[0].device)
    for total, run in zip(totals, runs, strict=True):
        words = run.view(torch.int64) if _word_size(run) == 8 else run
        for start in range(0, len(words), _WORDS_ON_TORCH):
            x = words[start : start + _WORDS_ON_TORCH].long()
            x = x + torch.arange(start, start + len(x), device=x.device) * (0x9E3779B97F4A7C15 - (1 << 64))
            x = shifted(x, 30) * (0xBF58476D1CE4E5B9 - (1 << 64))
            total += shifted(shifted(x, 27) * (0x94D049BB133111EB - (1 << 64)), 31).sum()
    return totals.tolist()


@triton.jit
def _digest(
    out: tl.tensor, table: tl.tensor, WORD: tl.constexpr, RUN: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    own = table + 3 * tl.program_id(1)
    words, count = tl.load(own + 1).to(tl.pointer_type(WORD)), tl.load(own + 2)
    first, stride = tl.program_id(0).to(tl.int64) * RUN, tl.num_programs(0).to(tl.int64) * RUN
    sums = tl.full((RUN,), 0, tl.int64)
    for start in range(loop_end(first), loop_end(count), loop_end(stride)):
        places = start + tl.arange(0, RUN).to(tl.int64)
        x = tl.load(words + places, places < count, 0).to(tl.int64).to(tl.uint64, bitcast=True)
        x += places.to(tl.uint64, bitcast=True) * 0x9E3779B97F4A7C15
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
        x = (x ^ x >> 27) * 0x94D049BB133111EB
        sums += tl.where(places < count, (x ^ x >> 31).to(tl.int64, bitcast=True), 0)
    if first < count:
        tl.atomic_add(out + tl.load(own), sum_of(sums, 0), sem="relaxed")
