"""Finds which inputs of each matrix are large, from one pass over synthetic tokens.

Outlier channels belong to the model and not to the text, so no calibration data is needed.
"""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kvpass.upstream.transformers_private import expert_stacks
from kvpass.weights.joined_rows import JoinedRows
from kvpass.weights.matrices import Matrix, swap_parameters
from kvpass.weights.model_tensors import replicate
from kvpass.weights.packed_tensor import PackedTensor

# Two texts, as a first token makes far larger values than any other, and not the same ones if it is BOS.
_TEXTS, _TOKENS = 2, 32
_log = logging.getLogger(__name__)


def input_squares(
    model: PreTrainedModel, matrices: Mapping[str, Matrix], after_each: Callable[[], None]
) -> dict[str, Tensor]:
    """The mean square of each input, for the matrices that the pass multiplies by."""
    squares: dict[str, Tensor] = {}

    def note(name: str, x: Tensor) -> None:
        after_each()
        squares[name] = x.float().square().mean(0).cpu()

    try:
        with _one_thread():
            with_input_hooks(model, matrices, note)(_synthetic_tokens(model))
    except Exception as error:  # compiling will name whatever is wrong with the model
        _log.debug("The probe stopped early: %s", error)
    return squares


def with_input_hooks(
    model: PreTrainedModel,
    matrices: Mapping[str, Matrix],
    note: Callable[[str, Tensor], None],
    hooks: Mapping[str, Callable[..., None]] | None = None,  # to run before the modules of these names
) -> Callable[[Tensor], None]:
    """A function that runs token ids through a copy of the model, noting each matrix's [tokens, inputs]."""
    replica = replicate(model).eval()
    # Held so, 16-bit matrices are multiplied in fp32, which on most CPUs is many times faster.
    dense = {name: m for name, m in matrices.items() if not isinstance(m.weight, PackedTensor)}
    swap_parameters(replica, {name: _held(matrix) for name, matrix in dense.items()})
    names = {id(replica.get_parameter(name)): name for name in matrices}

    def before(name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        note(name, inputs[0].flatten(0, -2))

    for module in replica.modules():
        # Only the first of an expert's matrices reads the module's own input.
        first = next(iter(expert_stacks(module).values()), getattr(module, "weight", None))
        if id(first) in names and not isinstance(module, nn.Embedding):
            module.register_forward_pre_hook(functools.partial(before, names[id(first)]))

    for name, hook in (hooks or {}).items():
        replica.get_submodule(name).register_forward_pre_hook(hook, with_kwargs=True)

    def run(token_ids: Tensor) -> None:
        token_ids = token_ids.to(replica.device)
        with torch.no_grad(), torch.autocast(replica.device.type, enabled=False):
            replica(input_ids=token_ids, attention_mask=torch.ones_like(token_ids), use_cache=False)

    return run


def _held(matrix: Matrix) -> nn.Parameter:
    """Without a copy, which the rows of a transposed stack would be."""
    if matrix.experts and matrix.transposed and matrix.weight.is_cpu:
        return matrix.holding(JoinedRows(matrix.weight.detach().mT.unbind()))
    return matrix.holding(matrix.rows)


def likely_tokens(vocabulary: int) -> Tensor:
    """Vocabularies list common tokens first, and in text the chance of a token falls with its rank."""
    shares = torch.rand(_TEXTS, _TOKENS, generator=torch.Generator().manual_seed(0), device="cpu")
    return (vocabulary ** (0.4 + 0.6 * shares.float())).long() - 1


def _synthetic_tokens(model: PreTrainedModel) -> Tensor:
    ids = likely_tokens(vocabulary := len(model.get_input_embeddings().weight))
    first = getattr(model.config.get_text_config(), "bos_token_id", None)
    if isinstance(first, int) and 0 <= first < vocabulary:
        ids[0, 0] = first
    return ids


@contextmanager
def _one_thread() -> Iterator[None]:
    """torch's sums follow the thread count, and the weights that are made from them must not."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
