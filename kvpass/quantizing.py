"""`quantize`: writes a model as an AWQ checkpoint."""

import copy
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils.logging import tqdm

from kvpass.compiler.compile import compile_model
from kvpass.errors import KVPassError, Unsupported
from kvpass.hf.causal_lm import causal_lm_in
from kvpass.text.prompts import Prompt, encode
from kvpass.weights.activation_stats import with_input_hooks
from kvpass.weights.awq.folds import folds_of
from kvpass.weights.awq.scaling import Scaling
from kvpass.weights.awq.search import best_clipped, best_scales, moments_of
from kvpass.weights.checkpoints import awq_layout
from kvpass.weights.matrices import Matrix, matrices_of
from kvpass.weights.model_tensors import named_tensors, replicate
from kvpass.weights.packed_tensor import PackedTensor

GROUP_SIZES = (128, 64, 32)
_WINDOW = 512


def quantize(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    texts: Iterable[Prompt] | str,
    out: str | os.PathLike[str],
    *,
    group_size: int | None = None,
    max_tokens: int = 16384,
) -> Path:
    """Writes the model to the new folder `out` as AWQ int4, with its tokenizer, and returns that folder.

    It calibrates on the first `max_tokens` of the texts, each a text or a list of chat messages. The group
    size is the largest of 128, 64 and 32 that fits the most weights, unless given. The model is not changed.
    """
    original = _quantisable(model)
    every = matrices_of(original)
    group = _group_size(group_size, every)
    matrices = {name: matrix for name, matrix in every.items() if _fits(matrix, group)}
    windows = _windows(original, tokenizer, texts, max_tokens)
    left_out = [n.removesuffix(".weight") for n, m in every.items() if n not in matrices and not m.is_table]
    target = _new_folder(out)
    with _atomic_folder(target) as folder, torch.no_grad():
        state = _quantised_state(original, matrices, windows, group)
        config = copy.deepcopy(original.config)
        config.quantization_config = awq_layout.settings_for(group, left_out)
        config.architectures, config.dtype = [type(original).__name__], original.dtype
        save_torch_state_dict(state, folder, metadata={"format": "pt"})
        config.save_pretrained(folder)
        original.generation_config.to_json_file(folder / "generation_config.json")
        tokenizer.save_pretrained(folder)
        for file in folder.glob("*.safetensors"):
            shutil.copymode(folder / "config.json", file)  # safetensors writes for the owner alone
    return target


def _quantised_state(
    model: PreTrainedModel, matrices: dict[str, Matrix], windows: list[Tensor], group: int
) -> dict[str, Tensor]:
    try:
        plan = compile_model(replicate(model).eval(), "torch").plan
    except Unsupported as cause:
        raise KVPassError(
            f"kvpass cannot quantise this model: {cause}. Use llm-compressor for it."
        ) from cause
    moments = _moments(model, matrices, windows, group)
    tensors = named_tensors(model)
    scaling = Scaling(tensors, matrices)
    for fold in tqdm(folds_of(plan, tensors, matrices), desc="kvpass: scaling", leave=False):
        consumers = [matrices[name].rows for name in fold.consumers]
        scaling.add(fold, best_scales(consumers, moments[fold.consumers[0]], fold.channels))

    tied = named_tensors(model, remove_duplicate=False).keys() - tensors.keys()
    dropped = {*tied, *matrices}
    state = {name: t.cpu() for name, t in model.state_dict().items() if name not in dropped} | scaling.vectors
    for name in tqdm(matrices, desc="kvpass: rounding", leave=False):
        rounded = best_clipped(scaling.matrix(name), scaling.moments(name, moments[name]))
        if not rounded.scales.isfinite().all():
            raise KVPassError(
                f"The weight {name!r} is not finite, or too large for fp16. Check the checkpoint."
            )
        state |= awq_layout.tensors_for(name.removesuffix(".weight"), *(part.flatten(1) for part in rounded))
    return state


def _moments(
    model: PreTrainedModel, matrices: dict[str, Matrix], windows: list[Tensor], group: int
) -> dict[str, Tensor]:
    # With next to nothing in them, a matrix that no token reaches is rounded as if all inputs were alike.
    moments = {
        name: 1e-6 * torch.eye(group).repeat(m.rows.shape[1] // group, 1, 1) for name, m in matrices.items()
    }

    def note(name: str, x: Tensor) -> None:
        if name in moments:
            moments[name] += moments_of(x, group).cpu()

    run = with_input_hooks(model, matrices_of(model), note)
    for window in tqdm(windows, desc="kvpass: calibrating", leave=False):
        run(window)
    for name, sums in moments.items():
        if not sums.isfinite().all():
            raise KVPassError(
                f"The inputs of {name!r} are not finite. Load the model as bfloat16 or float32."
            )
    return moments


def _quantisable(model: nn.Module) -> PreTrainedModel:
    original = causal_lm_in(model, "kvpass.quantize")
    if any(isinstance(parameter, PackedTensor) for parameter in original.parameters()):
        raise KVPassError(
            "This model's weights are packed already. Load the original ones without weights=, "
            "or call kvpass.restore(model) to go on from the rounded values."
        )
    if any(hasattr(module, "adapter_layer_names") for module in original.modules()):
        raise KVPassError("This model has an adapter. Merge it first, with merge_and_unload().")
    if any(matrix.experts for matrix in matrices_of(original).values()):
        raise KVPassError('quantize cannot write a mixture of experts. Load it with weights="int4".')
    return original


def _fits(matrix: Matrix, group: int) -> bool:
    outputs, inputs = matrix.rows.shape
    return not matrix.is_table and inputs % group == 0 and outputs % 8 == 0


def _group_size(wanted: int | None, matrices: dict[str, Matrix]) -> int:
    if wanted is not None and not (isinstance(wanted, int) and wanted in GROUP_SIZES):
        raise KVPassError(f"group_size={wanted!r} is not supported. Valid values: None, 128, 64, 32.")
    fitting = {g: sum(m.weight.numel() for m in matrices.values() if _fits(m, g)) for g in GROUP_SIZES}
    best = max(fitting, key=fitting.__getitem__)
    if not fitting[best]:
        raise KVPassError(
            "No matrix of this model has rows that divide into groups of 32. Use weights='int4'."
        )
    if wanted is not None and fitting[wanted] < fitting[best]:
        raise KVPassError(
            f"group_size={wanted} does not divide the rows of this model's matrices. Use {best}."
        )
    return wanted or best


def _windows(model: PreTrainedModel, tokenizer: Any, texts: Any, max_tokens: int) -> list[Tensor]:
    if not isinstance(max_tokens, int) or max_tokens < 1:
        raise KVPassError(f"max_tokens={max_tokens!r} is not supported. Give a positive number.")
    if not isinstance(texts, Iterable):
        raise KVPassError(f"texts must be texts or chats, but is {type(texts).__name__}. Read a file first.")
    longest = min(_WINDOW, getattr(model.config.get_text_config(), "max_position_embeddings", _WINDOW))
    windows: list[Tensor] = []
    for text in [texts] if isinstance(texts, str) else texts:
        text = text.removeprefix("\ufeff").replace("\r\n", "\n") if isinstance(text, str) else text
        if not (isinstance(text, str) and not text.strip()):
            ids = encode(tokenizer, text, awaits_reply=False)[:, :max_tokens]
            windows += [window for window in ids.split(longest, 1) if window.numel()]
            if not (max_tokens := max_tokens - ids.numel()):
                break
    if not windows:
        raise KVPassError("There is no text to calibrate on. Pass some like what the model will be given.")
    if (last := max(int(window.max()) for window in windows)) >= len(model.get_input_embeddings().weight):
        raise KVPassError(
            f"The token id {last} is outside the model's vocabulary. Use the model's own tokenizer."
        )
    return windows


def _new_folder(out: Any) -> Path:
    name = os.fspath(out) if isinstance(out, os.PathLike) else out
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise KVPassError(f"out={out!r} is not a path. Give a folder, which need not exist yet.")
    return Path(os.path.realpath(os.path.expanduser(name)))  # noqa: PTH111 (pathlib's own can raise)


@contextmanager
def _atomic_folder(target: Path) -> Iterator[Path]:
    """A folder to write to, whose files reach the target only if all goes well."""
    try:
        if (is_there := target.exists()) and (not target.is_dir() or any(target.iterdir())):
            raise KVPassError(f"{target} is there already, and is not an empty folder. Give a new one.")
        target.parent.mkdir(parents=True, exist_ok=True)
        parent = target if is_there else target.parent
        with tempfile.TemporaryDirectory(prefix=".kvpass-", dir=parent, ignore_cleanup_errors=True) as outer:
            # Made by mkdir, so that it has the user's usual permissions.
            (folder := Path(outer, "partial")).mkdir()
            yield folder
            if is_there:
                # The user's own folder stays, with its permissions. Nothing loads before the config is there.
                for file in sorted(folder.iterdir(), key=lambda file: file.name == "config.json"):
                    file.rename(target / file.name)
            else:
                folder.replace(target)
    except OSError as error:
        raise KVPassError(
            f"{target} cannot be written: {error}. Give another folder, or make room."
        ) from error
