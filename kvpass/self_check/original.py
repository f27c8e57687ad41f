"""The model's own code, as the self-check runs it: with its own attention, and with its cache."""

import inspect
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor
from torch.fx.node import map_aggregate
from transformers import GenerationConfig, PreTrainedModel

from kvpass.capture.call_trace import traced
from kvpass.capture.dry_products import PRODUCTS, dry
from kvpass.capture.recording import plain_forward
from kvpass.capture.tape import ByTensor
from kvpass.torch_private import OpOverload, TorchDispatchMode
from kvpass.transformers_private import (
    CACHE_ARGUMENT,
    attention_implementation,
    prepares_own_inputs,
    set_attention_implementation,
)
from kvpass.weights.model_tensors import configs_of, sharing_tensors


class Text(NamedTuple):
    tokens: list[int]
    positions: list[int]  # they may skip, and attention still counts tokens

    def first(self, count: int) -> "Text":
        return Text(self.tokens[:count], self.positions[:count])


class Outputs(NamedTuple):
    logits: Tensor  # [rows, vocabulary]
    kv: list[tuple[Any, Any]]  # each layer's keys and values, [kv_heads, tokens, size]


class Original:
    """A twin, as a forward pass may leave state behind."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = sharing_tensors(model)
        self.prepares_own_inputs = prepares_own_inputs(self._model)
        for config in configs_of(self._model):
            # The others are compiled for 16 bits.
            if attention_implementation(config) not in (None, "sdpa"):
                set_attention_implementation(config, "eager")

    def forward(self, text: Text, rows: int, cache: Any = None) -> tuple[Tensor, Any]:
        """The logits of the last tokens, and the cache. One that is given holds all tokens but the last."""
        ids, positions = torch.tensor([[text.tokens], [text.positions]], device=self._model.device)
        takes_rows = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        settings: dict[str, Any] = {"logits_to_keep": rows} if takes_rows else {}
        if cache is not None:
            settings |= {"attention_mask": torch.ones_like(ids), CACHE_ARGUMENT: cache}
            ids, positions = ids[:, -1:], positions[:, -1:]
        output = plain_forward(self._model, ids, positions, use_cache=True, **settings)
        return output.logits[0, -rows:], output.get(CACHE_ARGUMENT)

    def prefill_and_decode(self, text: Text, rows: int) -> Outputs:
        """The last token takes a step of its own, as code may treat such steps apart."""
        earlier, cache = self.forward(text.first(-1), max(1, rows - 1))
        last, cache = self.forward(text, 1, cache)
        layers = getattr(cache, "layers", [])
        kv = [(getattr(layer, "keys", None), getattr(layer, "values", None)) for layer in layers]
        return Outputs(torch.cat([earlier, last])[-rows:], map_aggregate(kv, _first_row))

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

    def digest_of_ops(self, text: Text, generated: Text) -> str:
        """Of those that the two methods above would call. It multiplies by no weight."""
        with torch.inference_mode(), _OpLog() as log, traced():
            if self.prepares_own_inputs:
                self.generated_logits(generated)
            self.prefill_and_decode(text, rows=2)
        return xxhash.xxh3_128_hexdigest(repr(log.ops).encode())


def _first_row(batch: Any) -> Any:
    return batch[0] if isinstance(batch, Tensor) and batch.dim() == 4 else None


class _OpLog(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Any] = []
        self._names: ByTensor[int] = ByTensor()  # for each result, the op that gave it

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ops.append((op.name(), map_aggregate((args, kwargs), self._described)))
        result = dry(op, args, kwargs or {}) if op in PRODUCTS else op(*args, **kwargs or {})
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if isinstance(tensor, Tensor):
                self._names[tensor] = len(self.ops)
        return result

    def _described(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return self._names.get(value), *value.shape, value.dtype
