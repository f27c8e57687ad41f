"""What every format's reader yields."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from kvpass.errors import KVPassError
from kvpass.kernels.packed import Format, Rounded
from kvpass.weights.checkpoints.mapped_file import MappedFile
from kvpass.weights.joined_rows import JoinedRows

if TYPE_CHECKING:
    from kvpass.weights.checkpoints.adapter import Adapter

MISMATCH = "Check that the config and the weights belong together."


class Quantised(NamedTuple):
    """A matrix that is still in its file, or a stack of experts with the rows of one after another."""

    format: Format
    shape: tuple[int, int]  # [outputs, inputs]
    read: Callable[[slice], Rounded]  # some of its rows, from a multiple of 32 to another or to the end
    order: Tensor | None = None  # of a reordered format, or a row for each of its orders
    experts: int = 0
    reading: str = ""  # the settings that decide its values, and that its format does not show


@dataclass(frozen=True)
class Checkpoint:
    name: str  # as the user gave it
    skeleton: PreTrainedModel  # with the right config, and no values in its tensors
    tensors: Mapping[str, Tensor | Quantised | JoinedRows]
    files: list[MappedFile]
    generation_config: GenerationConfig | None
    read_tokenizer: Callable[[], PreTrainedTokenizerBase]
    keeps_dtypes: bool = False  # a matrix stays in its file's dtype, whatever the model's
    known_tokens: Callable[[], dict[str, int]] = dict  # what any tokenizer for it must have
    # With that tokenizer in it. None if the model takes no images.
    read_processor: Callable[[PreTrainedTokenizerBase], Any] = lambda tokenizer: None
    adapters: Mapping[str, "Adapter"] = field(default_factory=dict)


@contextmanager
def wrap_errors(problem: str, remedy: str) -> Iterator[None]:
    """Libraries that read a bad file raise all kinds of errors, and seldom name it."""
    try:
        yield
    except KVPassError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise KVPassError(f"{problem} ({type(error).__name__}: {cause}). {remedy}") from error
