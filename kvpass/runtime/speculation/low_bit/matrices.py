"""Which of a decoder's matrices the copy has, and rounding them a little at a time."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from kvpass.kernels.backend import Bounds
from kvpass.kernels.ops import Linear
from kvpass.kernels.packed import Format, PackedMatrix
from kvpass.kernels.plan import Var
from kvpass.kernels.selection import make_backend
from kvpass.kernels.step import NOWHERE, ZEROS, Step, Visit
from kvpass.runtime.cache.pool import NULL_BLOCK
from kvpass.runtime.decoder import Decoder
from kvpass.weights.activation_stats import likely_tokens
from kvpass.weights.digest import digest_of
from kvpass.weights.rounding import DRAFT_FORMATS, rounding_steps

# Routers and adapters are narrower. They are cheap to read, and a router's errors cost the most.
_LEAST_OUTPUTS, _LEAST_INPUTS = 512, 256
_SAMPLED_ROWS = 4


def originals_of(decoder: Decoder) -> dict[Var, Tensor]:
    """In the order of their use."""
    backend, found = decoder.backend, dict[Var, Tensor]()
    for op in backend.plan.ops(Linear):
        own = {var: backend.bound(var) for var in op.weights}
        is_dense = all(isinstance(m, Tensor) and m.shape[1] >= _LEAST_INPUTS for m in own.values())
        if is_dense and sum(map(len, own.values())) >= _LEAST_OUTPUTS:
            found |= own
    return found


def layouts_of(originals: dict[Var, Tensor]) -> dict[str, tuple[Format, tuple[int, int]]]:
    """By their numbers. Bits pay most in the small matrices that all of a group of heads read."""
    width = min(matrix.shape[1] for matrix in originals.values())
    return {
        str(number): (DRAFT_FORMATS[len(matrix) < width], (len(matrix), matrix.shape[1]))
        for number, matrix in enumerate(originals.values())
    }


def sample_of(originals: dict[Var, Tensor]) -> str:
    """It tells models and training steps apart. Where it does not, drafts are a little worse."""
    rows = (matrix[:: -(-len(matrix) // _SAMPLED_ROWS)] for matrix in originals.values())
    return digest_of([torch.cat([own.flatten().view(torch.uint8) for own in rows])]).hex()


def rounding(decoder: Decoder, packed: dict[Var, PackedMatrix]) -> Iterator[None]:
    """Each step takes a few milliseconds, between which the decoder may run. It keeps no decoder alive.

    A made-up text passes through the layers meanwhile, to show which of a matrix's inputs are large.
    """
    target, tokens = decoder.backend, likely_tokens(decoder.vocabulary).flatten().tolist()
    rows = list(range(min(len(tokens), decoder.positions.end)))
    decoder.positions.reserve(len(rows))
    null, visits = [[NULL_BLOCK]] * len(decoder.kv.windows), [Visit(0, ZEROS), *map(Visit, rows[1:])]
    step = Step(tokens[: len(rows)], rows, [len(rows)], null, rows, null, visits=[visits])
    step.logs = [NOWHERE] * len(rows)
    probe = make_backend(target.name, target.plan, target.device, target.faults)
    instructions = list(target.plan.instructions())
    for var in target.plan.bound_vars():
        probe.bind(var, target.bound(var))

    def steps() -> Iterator[None]:
        after, left = None, dict(packed)
        for earlier, instruction in pairwise(instructions):
            if own := [var for var in instruction.factors if var in left]:
                probe.run(step, bounds=Bounds(after, after := earlier.out))
                squares = probe.read(vars(instruction.op)["x"], step).square().mean(0).nan_to_num(0)
                yield
                for var in own:
                    yield from rounding_steps(
                        left.pop(var), probe.bound(var), squares, "of a draft", is_quick=True
                    )

    return steps()
