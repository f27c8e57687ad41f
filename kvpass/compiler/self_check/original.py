"""The model's own code, as the self-check runs it: with its own attention, and with its cache."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor
from torch.fx.node import map_aggregate
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import LinearAttentionLayer

from kvpass.compiler.capture.call_trace import traced
from kvpass.compiler.capture.mixers import run_mixers_on_torch
from kvpass.compiler.capture.recording import plain_forward
from kvpass.compiler.self_check.op_log import OpLog
from kvpass.kernels.plan import Plan
from kvpass.runtime.decoder import CacheLayout
from kvpass.upstream.cache_states import states_in
from kvpass.upstream.transformers_private import (
    CACHE_ARGUMENT,
    attention_implementation,
    prepares_own_inputs,
    set_attention_implementation,
)
from kvpass.weights.model_tensors import configs_of, named_tensors, replicate, wrappers_of


class Text(NamedTuple):
    tokens: list[int]
    positions: list[int]  # they may skip, and attention still counts tokens

    def first(self, count: int) -> "Text":
        return Text(self.tokens[:count], self.positions[:count])


class Outputs(NamedTuple):
    logits: Tensor  # [rows, vocabulary]
    kv: list[tuple[Any, Any]]  # each layer's keys and values, [kv_heads, tokens, size]
    states: list[Tensor]  # each recurrent layer's, flat


class Original:
    """A replica by default, as a forward pass may leave state behind."""

    def __init__(
        self, model: PreTrainedModel, copies: bool = True, others: Mapping[str, Tensor] | None = None
    ) -> None:
        self._model = replicate(model, others) if copies else model
        self.cache_layout = CacheLayout([], [])  # as its latest run left that
        self.unplanned: dict[str, bytes] = {}  # digests of the weights that it reads, and the plan does not
        if copies:
            run_mixers_on_torch(self._model)
        self.prepares_own_inputs = prepares_own_inputs(self._model)
        for config in _of_fused_attention(self._model):
            set_attention_implementation(config, "eager")

    @staticmethod
    def can_run_uncopied(model: PreTrainedModel) -> bool:
        return not _of_fused_attention(model) and not any(map(wrappers_of, model.modules()))

    def forward(self, text: Text, rows: int, cache: Any = None, batch: int = 1) -> tuple[Tensor, Any]:
        """The logits of the last tokens, and the cache. One that is given holds all tokens but the last.

        Further rows of the batch hold the tokens backwards, and should change nothing.
        """
        device = self._model.device
        ids = torch.tensor([text.tokens, *[text.tokens[::-1]] * (batch - 1)], device=device)
        positions = torch.tensor([text.positions] * batch, device=device)
        takes_rows = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        settings: dict[str, Any] = {"logits_to_keep": rows} if takes_rows else {}
        if cache is not None:
            # A model with no attention may multiply one token by the whole mask, so `generate` drops that.
            mask = torch.ones_like(ids) if _attends(cache) else None
            settings |= {"attention_mask": mask, CACHE_ARGUMENT: cache}
            ids, positions = ids[:, -1:], positions[:, -1:]
        output = plain_forward(self._model, ids, positions, use_cache=True, **settings)
        return output.logits[0, -rows:], output.get(CACHE_ARGUMENT)

    def prefill_and_decode(self, text: Text, rows: int) -> Outputs:
        """The last token takes a step of its own, as code may treat such steps apart."""
        earlier, cache = self.forward(text.first(-1), max(1, rows - 1), batch=2)
        last, cache = self.forward(text, 1, cache, batch=2)
        layers = getattr(cache, "layers", [])
        pairs = ((getattr(layer, "keys", None), getattr(layer, "values", None)) for layer in layers)
        held = {index: pair for index, pair in enumerate(pairs) if pair[0] is not None}
        self.cache_layout = CacheLayout(list(held), list(states := states_in(cache)))
        kv, flat = (
            map_aggregate(list(held.values()), _first_row),
            [state[0].flatten() for state in states.values()],
        )
        return Outputs(torch.cat([earlier, last])[-rows:], kv, flat)

    def generated_logits(self, text: Text) -> Tensor:
        """After the last two tokens, as `generate` computes them."""
        prompt = torch.tensor([text.tokens[:-1]], device=self._model.device)
        self._model.generation_config = GenerationConfig(
            max_new_tokens=2, output_logits=True, return_dict_in_generate=True
        )
        output = self._model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            prefix_allowed_tokens_fn=lambda *_: text.tokens[-1:],
        )
        return torch.cat(output.logits)

    def hash_ops(self, plan: Plan, text: Text, generated: Text | None = None) -> str:
        """Of those that the two methods above would call. It multiplies by no weight."""
        tensors = named_tensors(self._model)
        weights = {name: tensors[name] for name in plan.weights if name in tensors}
        with torch.inference_mode(), OpLog(weights) as log, traced():
            if generated and self.prepares_own_inputs:
                self.generated_logits(generated)
            self.prefill_and_decode(text, rows=2)
        names = ((name, log.name_of(tensor)) for name, tensor in tensors.items())
        self.unplanned = {name: digest for name, digest in names if isinstance(digest, bytes)}
        return xxhash.xxh3_128_hexdigest(repr(log.ops).encode())


def _of_fused_attention(model: PreTrainedModel) -> list[PreTrainedConfig]:
    """Those kernels are compiled for 16 bits."""
    return [c for c in configs_of(model) if attention_implementation(c) not in (None, "sdpa", "eager")]


def _attends(cache: Any) -> bool:
    return not all(type(layer) is LinearAttentionLayer for layer in getattr(cache, "layers", [None]))


def _first_row(batch: Any) -> Any:
    return batch[0] if isinstance(batch, Tensor) and batch.dim() == 4 else None
