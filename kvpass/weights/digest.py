"""A name for weights' values that is the same in any process."""

from collections.abc import Iterable

import torch
import xxhash
from torch import Tensor

from kvpass.weights.packed_tensor import PackedTensor, file_matrix_of
from kvpass.weights.read_only import contents_of


def digest_of(weights: Iterable[Tensor]) -> bytes:
    state = xxhash.xxh3_128()
    for tensor in weights:
        state.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        matrix = file_matrix_of(tensor)
        # A matrix of the model's own dtype has the same digest in a file as in memory.
        if isinstance(tensor, PackedTensor) and (matrix is None or matrix.form != tensor.dtype):
            state.update(repr(tensor).encode())
        if matrix is None:
            values = contents_of(tensor).detach().cpu().contiguous()
            state.update(values.view(-1).view(torch.uint8).numpy().data)
        for part in () if matrix is None else matrix.parts():
            state.update(part)
    return state.digest()
