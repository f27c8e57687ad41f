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
from kvpass.upstream.transformers_conversions import as_saved, saved_rows
from kvpass.upstream.transformers_private import expert_stacks
from kvpass.weights.activation_stats import with_input_hooks
from kvpass.weights.awq.experts import ExpertMoments
from kvpass.weights.awq.folds import folds_of
from kvpass.weights.awq.scaling import Scaling
from kvpass.weights.awq.search import Int4, best_clipped, best_scales, moments_of, stacked
from kvpass.weights.checkpoints import awq_layout
from kvpass.weights.matrices import Matrix, gates_of, matrices_of, of_other_modalities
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
    matrices = _chosen(original, every, group)
    windows = _windows(original, tokenizer, texts, max_tokens)
    left_out = _left_out(original, every, matrices)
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
    mixtures = {
        name: ExpertMoments(module, group)
        for name, module in model.named_modules()
        if any(f"{name}.{stack}" in matrices for stack in expert_stacks(module))
    }
    moments = _moments(model, matrices, mixtures, windows, group)
    tensors, dense = named_tensors(model), {name: m for name, m in matrices.items() if not m.experts}
    scaling = Scaling(tensors, dense)
    for fold in tqdm(folds_of(plan, tensors, dense), desc="kvpass: scaling", leave=False):
        consumers = [matrices[name].rows for name in fold.consumers]
        scaling.add(fold, best_scales(consumers, moments[fold.consumers[0]], fold.channels))

    def rounded() -> Iterator[tuple[str, Int4]]:
        for name in dense:
            yield name, best_clipped(scaling.matrix(name), scaling.moments(name, moments[name]))
        for name, mixture in mixtures.items():
            first, second = f"{name}.{mixture.first}", f"{name}.{mixture.second}"
            yield from zip(
                (first, second), map(stacked, zip(*mixture.rounded(moments[first]), strict=True)), strict=True
            )
        for name, matrix in matrices.items():
            if matrix.experts and name.rpartition(".")[0] not in mixtures:
                stack = matrix.weight.detach().mT
                yield name, stacked([best_clipped(rows.cpu().float(), moments[name]) for rows in stack])

    tied = named_tensors(model, remove_duplicate=False).keys() - tensors.keys()
    dropped = {*tied, *matrices}
    state = {name: t.cpu() for name, t in model.state_dict().items() if name not in dropped} | scaling.vectors
    state = {name: tensor.contiguous() for name, tensor in as_saved(model, state).items()}
    for name, int4 in tqdm(rounded(), total=len(matrices), desc="kvpass: rounding", leave=False):
        if not int4.scales.isfinite().all():
            raise KVPassError(
                f"The weight {name!r} is not finite, or too large for fp16. Check the checkpoint."
            )
        (outputs, inputs), experts = matrices[name].shape, matrices[name].experts
        shape = (experts, outputs // experts, inputs) if experts else (outputs, inputs)
        for saved, rows in saved_rows(model, name, shape).items():
            state |= awq_layout.tensors_for(
                saved.removesuffix(".weight"), *(part.flatten(1)[rows] for part in int4)
            )
    return state


def _moments(
    model: PreTrainedModel,
    matrices: dict[str, Matrix],
    mixtures: dict[str, ExpertMoments],
    windows: list[Tensor],
    group: int,
) -> dict[str, Tensor]:
    """The mixtures gather their own meanwhile."""
    # With next to nothing in them, a matrix that no token reaches is rounded as if all inputs were alike.
    moments = {
        name: 1e-6 * torch.eye(group).repeat(m.shape[1] // group, 1, 1) for name, m in matrices.items()
    }

    def note(name: str, x: Tensor) -> None:
        if name in moments:
            moments[name] += moments_of(x, group).cpu()

    run = with_input_hooks(model, matrices_of(model), note, {name: m.note for name, m in mixtures.items()})
    for window in tqdm(windows, desc="kvpass: calibrating", leave=False):
        run(window)
    for name, sums in (moments | {name: mixture.sums for name, mixture in mixtures.items()}).items():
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
    return original


def _fits(matrix: Matrix, group: int) -> bool:
    outputs, inputs = matrix.shape
    # An expert's gate and up may be saved apart.
    return not matrix.is_table and inputs % group == 0 and outputs % (16 * matrix.experts or 8) == 0


def _chosen(model: PreTrainedModel, every: dict[str, Matrix], group: int) -> dict[str, Matrix]:
    """Gates, routers and towers stay as they are, and a layer's stacks of experts go together."""
    exact, of_experts = (
        gates_of(model) | of_other_modalities(model),
        {id(m.weight): m for m in every.values() if m.experts},
    )
    for module in model.modules():
        held = (id(p) for child in module.children() for p in child.parameters(recurse=False))
        stacks = [of_experts[key] for key in held if key in of_experts]
        if not all(_fits(stack, group) for stack in stacks):
            exact |= {id(stack.weight) for stack in stacks}
        exact |= {id(p) for p in module.parameters() if stacks and p.shape[:-1] == (stacks[0].experts,)}
    return {name: m for name, m in every.items() if _fits(m, group) and id(m.weight) not in exact}


def _left_out(model: PreTrainedModel, every: dict[str, Matrix], chosen: dict[str, Matrix]) -> list[str]:
    """Other readers take a router for a linear layer, whatever transformers makes of it."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    plain = {
        name: parameter.detach()
        for name, parameter in model.named_parameters()
        if name not in chosen
        and id(parameter) not in tables
        and (not every[name].is_table if name in every else parameter.dim() == 2)
    }
    return [
        name.removesuffix(".weight") for name in as_saved(model, {n: p.to("meta") for n, p in plain.items()})
    ]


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
