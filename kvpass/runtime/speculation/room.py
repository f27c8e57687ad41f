"""Where a drafter that nobody has asked for may have weights of its own."""

import torch

from kvpass.errors import KVPassError
from kvpass.kernels.cpu.variants import native_backends
from kvpass.runtime.decoder import Decoder
from kvpass.system.sizes import free_memory

MOST_SHARE = 0.35  # of the model's weights, for all such drafters together


def can_draft_beside(decoder: Decoder) -> bool:
    """On a GPU, the host's work for a drafter's step would take most of what it saves."""
    return decoder.is_plain and decoder.backend.name in native_backends()


def fits_beside(decoder: Decoder, nbytes: int, weight_memory: int | None) -> bool:
    budget = (weight_memory or 2 * decoder.weight_bytes) - decoder.weight_bytes
    return nbytes <= min(MOST_SHARE * decoder.weight_bytes, budget)


def check_free_memory(nbytes: int) -> None:
    if 3 * nbytes > free_memory(torch.device("cpu")):
        raise KVPassError("memory is short")
