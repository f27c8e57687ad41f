"""Stacks of experts. Each is scaled and clipped for the tokens that choose it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kvpass.upstream.transformers_private import between_expert_matrices, expert_stacks
from kvpass.weights.awq.search import Int4, best_clipped, best_scales, moments_of

_PRIOR_TOKENS = 8


class ExpertMoments:
    """Of the inputs of each expert's second matrix. Its first reads much the same as the others' do."""

    def __init__(self, module: nn.Module, group: int) -> None:
        self._module, self._group = module, group
        self.first, self.second = expert_stacks(module)
        experts, _, inputs = self.matrices(self.second).shape
        # They count for a few tokens, so that an expert that few choose is not fitted to those alone.
        self.sums = _PRIOR_TOKENS * torch.eye(group).repeat(experts, inputs // group, 1, 1)

    def matrices(self, name: str) -> Tensor:
        """[experts, outputs, inputs]"""
        stack = getattr(self._module, name).detach()
        return stack.mT if self._module.is_transposed else stack

    def note(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A hook before the module."""
        x, chosen, *_rest = *args, *kwargs.values()
        x, module = x.flatten(0, -2), self._module
        for expert in set(chosen.flatten().tolist()).intersection(range(len(self.sums))):
            y = (
                x[(chosen.reshape(len(x), -1) == expert).any(1)].float()
                @ self.matrices(self.first)[expert].float().T
            )
            y = y + getattr(module, f"{self.first}_bias")[expert] if module.has_bias else y
            self.sums[expert] += moments_of(between_expert_matrices(module, y), self._group).cpu()

    def rounded(self, first_moments: Tensor) -> Iterator[tuple[Int4, Int4]]:
        """Each expert's two matrices. Where it changes nothing, scales move from its second to its first."""
        inputs = self.matrices(self.second).shape[2]
        can_scale = self._is_linear_in_up(inputs)
        for expert, moments in enumerate(self.sums):
            first, second = (
                self.matrices(name)[expert].to("cpu", torch.float32, copy=True)
                for name in (self.first, self.second)
            )
            if can_scale:
                scales = best_scales([second], moments, torch.arange(inputs))
                first[inputs:] /= scales[:, None]
                second, factors = second * scales, scales.view(moments.shape[:2])
                moments = moments / factors[:, :, None] / factors[:, None, :]
            yield best_clipped(first, first_moments), best_clipped(second, moments)

    def _is_linear_in_up(self, inputs: int) -> bool:
        """Whether the first matrix's second half only multiplies, however large it is."""
        if self._module.has_bias or not self._module.has_gate:
            return False
        gate = torch.linspace(-4, 4, inputs, device=self.matrices(self.first).device)[None]
        once, scaled = (
            between_expert_matrices(self._module, torch.cat([gate, gate * size], 1)) for size in (1, 2**16)
        )
        return torch.equal(once * 2**16, scaled)
