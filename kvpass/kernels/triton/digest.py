"""Digests of memory on a GPU, which read it once and copy nothing. They only have to show a change."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvpass.kernels.triton.launch import Launch, tiles_of
from kvpass.kernels.triton.primitives import sum_of
from kvpass.kernels.triton.target import target_of

_RUN = 8192  # words


def digests(runs: Sequence[Tensor]) -> list[int]:
    """Of flat tensors of bytes, all on one device."""
    device = runs[0].device
    out, target = torch.zeros(len(runs), dtype=torch.int64, device=device), target_of(device, False)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        for index, run in enumerate(runs):
            digest(out[index:], run).run(target)
    return out.tolist()


def digest(out: Tensor, run: Tensor) -> Launch:
    words = run if (run.storage_offset() | run.data_ptr() | len(run)) % 4 else run.view(torch.int32)
    return Launch(_digest, (tiles_of(len(words), _RUN),), out, words, len(words), _RUN, num_warps=8)


@triton.jit
def _digest(
    out: tl.tensor, words: tl.tensor, count: tl.tensor, RUN: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    """The sum of each word, mixed with its place as SplitMix64 mixes. No change of one word can cancel."""
    places = tl.program_id(0).to(tl.int64) * RUN + tl.arange(0, RUN)
    x = tl.load(words + places, places < count, 0).to(tl.int64).to(tl.uint64, bitcast=True)
    x += places.to(tl.uint64, bitcast=True) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    tl.atomic_add(out, sum_of((x ^ x >> 31).to(tl.int64, bitcast=True), 0), sem="relaxed")
