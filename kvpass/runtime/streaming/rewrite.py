"""layer(weights in a file)  ->  acquire; layer(weights in a buffer); release

The kernels read the same bytes as they would from resident weights, so they give the same bits.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from kvpass.kernels.buffers import assign_buffers
from kvpass.kernels.ops import Embedding
from kvpass.kernels.packed import PackedMatrix
from kvpass.kernels.plan import Instruction
from kvpass.kernels.program import FEW_ROWS
from kvpass.kernels.step import BLOCK_SIZE
from kvpass.runtime.bound_plan import BoundPlan, computed_by_callback, matrices_read_by, with_vars
from kvpass.runtime.policy import STEP_TOKENS
from kvpass.runtime.streaming.device_ring import DeviceRing
from kvpass.runtime.streaming.head_pieces import split_head
from kvpass.runtime.streaming.lookups import FileLookup
from kvpass.runtime.streaming.memory_plan import MIN_BUFFERS, MemoryPlan, plan_memory, too_small
from kvpass.runtime.streaming.ring import Ring
from kvpass.runtime.streaming.stage import Stage
from kvpass.weights.file_matrix import FileMatrix
from kvpass.weights.packed_tensor import file_matrix_of
from kvpass.weights.read_only import contents_of

# In the place of a number of bytes: nothing is loaded for good.
ONLY_THE_RING = 0
# A budget of just the weights' size has to do, although the plan derives a few small constants.
_LEEWAY = 1.002


class Streamed(NamedTuple):
    bytes_a_step: int = 0
    step_tokens: int = STEP_TOKENS


def stream(bound: BoundPlan, budget: int | None, backend: str, device: torch.device) -> Streamed:
    """Afterwards no instruction reads a matrix in a file. With no budget, all of them are loaded."""
    matrices = {matrix for instruction in bound for matrix in _in_files(bound, instruction)}
    if not matrices:
        return Streamed()
    fixed = _fixed_bytes(bound, device)
    whole = fixed + sum(matrix.nbytes for matrix in matrices)
    if budget is None or whole <= _LEEWAY * budget:
        _load_all(bound, device)
        return Streamed()

    look_up_in_files(bound, backend, device)
    if largest := max((_stage(bound, segment, device).nbytes for segment in bound.segments[:-1]), default=0):
        # Triton sums a matrix of few rows in another order.
        is_long = backend == "triton" and max(i.width for i in bound.segments[-1]) > FEW_ROWS
        split_head(bound, largest, min_rows=FEW_ROWS + 1 if is_long else 1)
    stages = {index: _stage(bound, segment, device) for index, segment in enumerate(bound.segments)}
    stages = {index: stage for index, stage in stages.items() if stage.size}
    if not stages:
        return Streamed()
    sizes = [stage.size for stage in stages.values()]
    if budget == ONLY_THE_RING:
        memory = MemoryPlan(set(), MIN_BUFFERS, STEP_TOKENS)
    elif budget < (least := fixed + MIN_BUFFERS * max(sizes)):
        raise too_small(budget, min(least, whole))
    else:
        memory = plan_memory(budget, fixed, sizes, functools.partial(_activation_bytes, bound))

    streamed = {index: stage for n, (index, stage) in enumerate(stages.items()) if n not in memory.resident}
    ring = _ring(list(streamed.values()), memory.buffers, device)
    for index in stages.keys() - streamed.keys():
        _rebind(bound, index, stages[index].matrices_in(ring.loaded(stages[index])))
    for turn, (index, stage) in enumerate(streamed.items()):
        _pass_through(bound, index, ring, turn)
        _rebind(bound, index, stage.matrices_in(ring.buffer_of(turn)))
    return Streamed(sum(stage.nbytes for stage in streamed.values()), memory.step_tokens)


def look_up_in_files(bound: BoundPlan, backend: str, device: torch.device) -> None:
    """The embedding table then takes no memory."""
    plan = bound.plan
    for segment in bound.segments:
        for index, instruction in enumerate(segment):
            if isinstance(instruction.op, Embedding) and instruction.op.indices == plan.token_ids:
                for table in _in_files(bound, instruction):
                    segment[index] = computed_by_callback(
                        instruction, FileLookup(table, backend, device, bound.faults), plan.step
                    )


def _load_all(bound: BoundPlan, device: torch.device) -> None:
    ring = _ring([], 0, device)
    loaded: dict[FileMatrix, PackedMatrix | Tensor] = {}
    for index, segment in enumerate(bound.segments):
        missing = (matrix for i in segment for matrix in _in_files(bound, i) if matrix not in loaded)
        if (stage := Stage(missing, by_pages=device.type == "cpu")).size:
            loaded |= stage.matrices_in(ring.loaded(stage))
        _rebind(bound, index, loaded)


def _ring(stages: list[Stage], buffers: int, device: torch.device) -> Ring:
    return (Ring if device.type == "cpu" else DeviceRing)(stages, buffers, device)


def _stage(bound: BoundPlan, segment: list[Instruction], device: torch.device) -> Stage:
    return Stage((matrix for i in segment for matrix in _in_files(bound, i)), by_pages=device.type == "cpu")


def _in_files(bound: BoundPlan, instruction: Instruction) -> list[FileMatrix]:
    """The matrices in files that an instruction reads along their rows. Binding copies any others."""
    tensors = (bound.constants.get(var) for var in matrices_read_by(instruction))
    return [matrix for t in tensors if (matrix := file_matrix_of(t)) is not None and not t.transposed]  # type: ignore[union-attr]


def _rebind(bound: BoundPlan, index: int, placed: Mapping[FileMatrix, PackedMatrix | Tensor]) -> None:
    """To new variables, as another segment may have the same matrix in another buffer."""
    segment = bound.segments[index]
    for at, instruction in enumerate(segment):
        if in_files := _in_files(bound, instruction):
            old = {var: bound.constants[var] for var in instruction.inputs if var in bound.constants}
            new = {
                var: bound.constant(tensor.holding(placed[matrix]))
                for var, tensor in old.items()
                if (matrix := file_matrix_of(tensor)) is not None and matrix in in_files
            }
            segment[at] = with_vars(instruction, new)


def _pass_through(bound: BoundPlan, index: int, ring: Ring, turn: int) -> None:
    segment = bound.segments[index]
    readers = [at for at, instruction in enumerate(segment) if _in_files(bound, instruction)]
    # A step that wants no logits then skips the head.
    on_wanted = all(segment[at].on_wanted for at in readers)
    segment.insert(readers[-1] + 1, bound.callback(functools.partial(ring.release, turn), (), on_wanted))
    segment.insert(readers[0], bound.callback(functools.partial(ring.acquire, turn), (), on_wanted))


def _fixed_bytes(bound: BoundPlan, device: torch.device) -> int:
    """Of the constants that stay in the device's memory, whatever the budget."""
    streamable = {matrix for instruction in bound for matrix in _in_files(bound, instruction)}
    return sum(
        contents_of(tensor).nbytes
        for tensor in bound.constants_in_use.values()
        if file_matrix_of(tensor) not in streamable and contents_of(tensor).device == device
    )


def _activation_bytes(bound: BoundPlan, tokens: int) -> int:
    buffers = assign_buffers(list(bound), bound.plan.logits).buffers.values()
    # The largest draft wants a block of rows, and their logits are copied once.
    return sum(4 * buffer.width * (2 * BLOCK_SIZE if buffer.on_wanted else tokens) for buffer in buffers)
