"""From a model whose checkpoint has a multi-token prediction layer to a drafter that runs it."""

import dataclasses
import logging
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import cached_file

from kvpass.hf.draft_models import CompiledDraft
from kvpass.options import Options
from kvpass.runtime.decoder import Decoder
from kvpass.runtime.speculation.prediction_layer import PredictionLayer
from kvpass.runtime.speculation.room import can_draft_beside, check_free_memory, fits_beside
from kvpass.system.sizes import parse_size
from kvpass.upstream import transformers_mtp
from kvpass.upstream.transformers_private import revision_of
from kvpass.weights.checkpoints.safetensors_files import WHOLE, read_tensors
from kvpass.weights.checkpoints.skeleton import DTYPES
from kvpass.weights.checkpoints.source import Source
from kvpass.weights.model_tensors import replicate
from kvpass.weights.origin import Origin

_log = logging.getLogger(__name__)


class CompiledPrediction:
    def __init__(self, target: PreTrainedModel, folder: Path, options: Options) -> None:
        # Loading may draw random numbers, and the program's seed must give the text that it gave before.
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.device("cpu"):
            self._layer = transformers_mtp.read_layer(replica := replicate(target), folder)
            model = transformers_mtp.as_a_model(self._layer, replica)
        self._embedding = model.get_input_embeddings()
        self.nbytes = sum(parameter.nbytes for parameter in self._layer.parameters())
        # Its KV depends on hidden states, which no address names.
        self._draft = CompiledDraft(model, target, dataclasses.replace(options, reuse="off"), Origin())

    def shares_weights_with(self, target: PreTrainedModel) -> bool:
        return getattr(target.get_input_embeddings(), "weight", None) is self._embedding.weight

    def drafter(self, target: Decoder) -> PredictionLayer | None:
        """None if either model has changed so that they no longer fit."""
        engine = self._draft.engine() if can_draft_beside(target) and target.head_input else None
        if engine and engine.decoder.head_input and engine.decoder.embedding_width == target.embedding_width:
            return PredictionLayer(engine, self._join)
        return None

    def _join(self, tokens: list[int], hidden: Tensor) -> Tensor:
        embeddings = self._embedding(torch.tensor(tokens, device=hidden.device))
        return transformers_mtp.inputs_of(self._layer, embeddings, hidden).float()


def prediction_of(model: PreTrainedModel, decoder: Decoder, options: Options) -> CompiledPrediction | None:
    """It downloads nothing. Nobody has asked for the layer, so where it cannot be had there is no warning."""
    if not (model.name_or_path and can_draft_beside(decoder) and transformers_mtp.may_have_layer(model)):
        return None
    try:
        revision = revision_of(model.config)
        config = cached_file(model.name_or_path, "config.json", revision=revision, local_files_only=True)
        stored, _ = read_tensors(Source(str(folder := Path(config).parent), is_local=True), WHOLE)
        own = [stored[name] for name in transformers_mtp.names_of_layer(model, stored)]
        size = sum(tensor.numel() for tensor in own) * model.dtype.itemsize
        budget = parse_size(options.weight_memory)
        if size and all(t.dtype in DTYPES for t in own) and fits_beside(decoder, size, budget):
            check_free_memory(size)
            prediction = CompiledPrediction(model, folder, options)
            return prediction if prediction.drafter(decoder) else None
    except Exception as error:  # transformers raises all kinds
        _log.debug("No prediction layer to draft with: %s", error)
    return None
