"""A copy of all that some ops write in a step, so that the step can run twice."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from kvpass.kernels import ops
from kvpass.kernels.ops.recurrent import Mixer, StoreRows
from kvpass.kernels.step import BLOCK_SIZE, NOWHERE, Step
from kvpass.kernels.triton.task import Task


class Snapshot:
    def __init__(self, tasks: Iterable[Task], step: Step) -> None:
        # Most results share a few buffers.
        places = {(t.data_ptr(), t.shape): (t, rows) for task in tasks for t, rows in _written(task, step)}
        self._copies = [(tensor, rows, tensor[rows].clone()) for tensor, rows in places.values()]

    def restore(self) -> None:
        for tensor, rows, copy in self._copies:
            tensor[rows] = copy

    def is_current(self) -> bool:
        """To the bit, NaNs included."""
        return all(torch.equal(_bytes(tensor[rows]), _bytes(copy)) for tensor, rows, copy in self._copies)


def _written(task: Task, step: Step) -> Iterator[tuple[Tensor, list[int] | slice]]:
    op = task.op
    if task.out is not None:
        yield task.out, slice(task.rows_in(step))
    if isinstance(op, ops.StoreKV | ops.SealKV):
        slots = step.slots
        touched = [{slot // BLOCK_SIZE for slot in slots[rows]} for rows, _ in step.sequences()]
        if isinstance(op, ops.StoreKV):
            tables, pools = [table for _, table in step.sequences(op.group)], [op.keys, op.values]
        else:
            tables, pools = [step.sealed_table(i, op.group) for i in range(len(touched))], [op.sealed]
        blocks = {table[i] for table, own in zip(tables, touched, strict=True) for i in own if i < len(table)}
        yield from ((pool, list(blocks)) for pool in pools)
    elif isinstance(op, Mixer):
        yield op.state, list({visit.store for own in step.visits for visit in own} - {NOWHERE})
    elif isinstance(op, StoreRows):
        yield op.log, list(set(step.logs) - {NOWHERE})


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.flatten().contiguous().view(torch.uint8)
