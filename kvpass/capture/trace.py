"""Captures `(token_ids[1, T], positions[1, T]) -> logits`, without the cache."""

import inspect

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from transformers import PreTrainedModel

from kvpass.capture.attention import IMPLEMENTATION, capturing_attention
from kvpass.capture.recorder import Recorder
from kvpass.errors import Unsupported
from kvpass.passes.captured_attention import causal_attention
from kvpass.passes.graph import Depends
from kvpass.transformers_private import set_attention_implementation
from kvpass.weights.model_tensors import configs_of, named_tensors, sharing_tensors

_TOKENS = 7


def capture(model: PreTrainedModel) -> GraphModule:
    """Leaves the model, its config and the random generator as they were."""
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise Unsupported("its forward takes no position_ids")
    # Models built from one config object share it, so the attention is switched on a copy.
    twin = sharing_tensors(model)
    for config in configs_of(twin):
        set_attention_implementation(config, IMPLEMENTATION)

    recorder = Recorder(named_tensors(twin))
    with torch.inference_mode(False), torch.no_grad():
        token_ids = torch.ones(1, _TOKENS, dtype=torch.long, device=model.device)
        positions = torch.arange(_TOKENS, device=model.device)[None]
        recorder.add_input("token_ids", token_ids, Depends.TOKENS)
        recorder.add_input("positions", positions, Depends.POSITION)
        with capturing_attention(recorder), recorder.recording():
            logits = forward_without_cache(twin, token_ids, positions)
        graph = recorder.finish(logits)
    if not graph.find_nodes(op="call_function", target=causal_attention):
        raise Unsupported("its attention does not go through transformers' AttentionInterface")
    return GraphModule(nn.Module(), graph)


def forward_without_cache(model: PreTrainedModel, token_ids: Tensor, positions: Tensor) -> Tensor:
    # With no mask, transformers would search the positions for packed sequences.
    mask = torch.ones(token_ids.shape, dtype=torch.long, device=token_ids.device)
    outputs = model(
        input_ids=token_ids, position_ids=positions, attention_mask=mask, use_cache=False, return_dict=True
    )
    return outputs.logits
