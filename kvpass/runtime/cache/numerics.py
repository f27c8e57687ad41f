"""Which kernels' bits a decoder's KV has."""

import torch
from torch import Tensor

from kvpass.kernels.cpu.variants import numerics_of
from kvpass.kernels.interpreter import TorchCall
from kvpass.kernels.ops import Attend, Product
from kvpass.kernels.sealed import SealedFormat
from kvpass.runtime.decoder import Decoder
from kvpass.weights.packed_tensor import file_matrix_of, format_of

_TILE_DEPTH = 32  # attention multiplies in bf16 only if its heads are a multiple of this wide


def kernels_of(decoder: Decoder) -> str:
    """The same for decoders that compute the same bits from the same plan and weights."""
    multiplies_bf16 = _multiplies_bf16(decoder)
    # A decoder on several devices names a variant for each.
    words = [numerics_of(word, multiplies_bf16) for word in decoder.backend.variant.split(" ")]
    # Entries that were sealed another way have the same format and plan, and must miss.
    forms = (SealedFormat(kv.bits, kv.key_size, kv.value_size) for kv in decoder.plan.layers if kv.bits)
    return " ".join(words + ["sparing sinks"] * any(form.spares_sinks for form in forms))


def _multiplies_bf16(decoder: Decoder) -> bool:
    """Whether a kernel may multiply bf16 values by bf16 values. In doubt it may."""
    plan = decoder.plan
    if not any(op.round_inputs for op in plan.ops(Product) + plan.ops(Attend)):
        return False
    casts = (i.op for i in plan.constants if isinstance(i.op, TorchCall))
    return (
        any(
            layer.dtype == torch.bfloat16
            and layer.key_size % _TILE_DEPTH == layer.value_size % _TILE_DEPTH == 0
            for layer in plan.layers
        )
        or any(_is_bf16_matrix(decoder.tensors[name]) for name in plan.weights)
        or any(torch.bfloat16 in (*cast.args, *cast.kwargs.values()) for cast in casts)
    )


def _is_bf16_matrix(weight: Tensor) -> bool:
    dtypes = weight.dtype, getattr(file_matrix_of(weight), "form", None)
    return weight.dim() > 1 and format_of(weight) is None and torch.bfloat16 in dtypes
