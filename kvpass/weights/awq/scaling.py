"""A model's parameters with scales folded in. The model itself is never changed."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kvpass.weights.awq.folds import Fold
from kvpass.weights.matrices import Matrix


class Scaling:
    def __init__(self, tensors: Mapping[str, Tensor], matrices: Mapping[str, Matrix]) -> None:
        self._tensors, self._matrices = tensors, matrices
        self.vectors: dict[str, Tensor] = {}  # those that have changed, in their own dtype
        self._row_divisors: dict[str, Tensor] = {}
        self._input_factors: dict[str, Tensor] = {}

    def add(self, fold: Fold, scales: Tensor) -> None:
        for index, (name, rows, offset) in enumerate(fold.producers):
            if name in self._matrices:
                divisors = self._row_divisors.setdefault(name, torch.ones(len(self._matrices[name].rows)))
                divisors[rows] *= scales
                continue
            vector = self.vectors.setdefault(name, self._tensors[name].detach().cpu().clone())
            before = vector[rows].float() + offset
            vector[rows] = before / scales - offset
            if index == 0:
                # The consumers undo what a norm's weights have become after rounding, not what was meant.
                after = vector[rows].float() + offset
                scales = torch.where((after != 0) & (before != 0), before / after, scales)
        self._input_factors |= dict.fromkeys(fold.consumers, scales[fold.channels])

    def matrix(self, name: str) -> Tensor:
        """[outputs, inputs], in fp32."""
        weights = self._matrices[name].rows.cpu().float() * self._input_factors.get(name, 1.0)
        return weights.div_(self._row_divisors[name][:, None]) if name in self._row_divisors else weights

    def moments(self, name: str, unscaled: Tensor) -> Tensor:
        """Of the inputs that the scaled matrix gets."""
        if name not in self._input_factors:
            return unscaled
        factors = self._input_factors[name].view(unscaled.shape[:2])
        return unscaled / factors[:, :, None] / factors[:, None, :]
