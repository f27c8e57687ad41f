"""A checkpoint's multi-token prediction (MTP) layer, as transformers reads and computes it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel, modeling_layers


def may_have_layer(model: PreTrainedModel) -> bool:
    """Whether its class expects one in checkpoints, and this transformers can read one."""
    ignored = model._keys_to_ignore_on_load_unexpected or ()
    has_count = getattr(model.config.get_text_config(), "num_mtp_layers", None)
    can_read = hasattr(getattr(modeling_layers, "MtpModel", None), "get_mtp_weights_regex")
    return bool(can_read and ignored and (has_count or any("mtp" in pattern for pattern in ignored)))


def names_of_layer(model: PreTrainedModel, stored: Iterable[str]) -> list[str]:
    # transformers' pattern takes in all that the model leaves unread, be it a vision tower.
    unread = modeling_layers.MtpModel.get_mtp_weights_regex(model)
    return [name for name in stored if unread.search(name) and re.search(r"mtp|layers\.\d", name)]


def read_layer(replica: PreTrainedModel, folder: Path) -> Any:
    """The first, if there are several. It changes the replica's config."""
    config = replica.config.get_text_config()
    # A config that says nothing of the layer has one, of the kind of the model's last.
    count = config.num_mtp_layers = getattr(config, "num_mtp_layers", None) or 1
    for kinds in ("layer_types", "mlp_layer_types"):
        if getattr(config, kinds, None) and not getattr(config, f"mtp_{kinds}", None):
            setattr(config, f"mtp_{kinds}", getattr(config, kinds)[-1:] * count)
    replica.config.name_or_path, replica.config.dtype = str(folder), replica.dtype
    layer = modeling_layers.MtpModel.from_pretrained(replica, device_map={"": "cpu"}).layers[0]
    if type(layer) is not modeling_layers.MtpLayer or layer.post_norm is None:
        raise ValueError("it is not a decoder layer between a projection and a norm")
    return layer


def as_a_model(layer: Any, replica: PreTrainedModel) -> PreTrainedModel:
    """A causal LM of that one layer, with the replica's embedding and head. It takes `inputs_of`."""
    config = layer.config
    config.num_hidden_layers, config.name_or_path = 1, ""
    for kinds in ("layer_types", "mlp_layer_types"):
        if getattr(config, kinds, None):
            setattr(config, kinds, getattr(config, kinds)[:1])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=replica.dtype, trust_remote_code=False)
    decoder = model.get_decoder()
    decoder.layers[0], decoder.norm = layer.mtp_block, layer.post_norm
    if hasattr(decoder, "rotary_emb"):
        decoder.rotary_emb = replica.get_decoder().rotary_emb
    model.set_input_embeddings(replica.get_input_embeddings())
    model.set_output_embeddings(replica.get_output_embeddings())
    return model.eval()


def inputs_of(layer: Any, embeddings: Tensor, hidden: Tensor) -> Tensor:
    """From tokens' embeddings, and the hidden states that they were chosen from."""
    dtype = layer.eh_proj.weight.dtype
    halves = [layer.enorm(embeddings.to(dtype)), layer.hnorm(hidden.to(dtype))]
    return layer.eh_proj(
        torch.cat(halves[:: -1 if getattr(layer.config, "mtp_hidden_states_first", 0) else 1], -1)
    )
