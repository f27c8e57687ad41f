"""The least that a model's plan has to read and compute, op by op."""

import math
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

import kvpass
from benchmarks.machine import Ceilings
from kvpass.kernels.ops import Attend, ExpertLinear
from kvpass.weights.binding import constants_of
from kvpass.weights.packed_tensor import format_of
from kvpass.weights.read_only import contents_of


class Product(NamedTuple):
    """A token's share of one matrix."""

    weights: float
    nbytes: float
    is_packed: bool
    on_wanted: bool


class Roofline:
    """Only products and attention count. Norms, activations and softmax are taken to be free."""

    def __init__(self, model: PreTrainedModel) -> None:
        decoder = model.generate.current_engine().decoder
        constants = constants_of(decoder.plan, decoder.tensors, torch.device("cpu"))
        self._kv_bytes = kvpass.report(model).kv_bytes_per_token
        self._attention_width = sum(i.width for i in decoder.plan.instructions() if isinstance(i.op, Attend))
        self._products = []
        for instruction in decoder.plan.instructions():
            experts = instruction.op.experts if isinstance(instruction.op, ExpertLinear) else 0
            met = model.config.num_experts_per_tok / experts if experts else 1
            for matrix in map(constants.get, instruction.factors):
                sizes = met * math.prod(matrix.shape), met * contents_of(matrix).nbytes
                self._products.append(Product(*sizes, format_of(matrix) is not None, instruction.on_wanted))

    def step_bytes(self, context: int) -> float:
        return sum(product.nbytes for product in self._products) + context * self._kv_bytes

    def prefill_seconds(self, tokens: int, machine: Ceilings) -> float:
        """Each op is bound by its arithmetic, or by one read of its weights."""
        nanoseconds = 2 * self._attention_width * tokens**2 / machine.gflop_s
        for weights, nbytes, is_packed, on_wanted in self._products:
            peak = machine.byte_gop_s if is_packed else machine.gflop_s
            nanoseconds += max(2 * weights * (1 if on_wanted else tokens) / peak, nbytes / machine.read_gb_s)
        return nanoseconds / 1e9
