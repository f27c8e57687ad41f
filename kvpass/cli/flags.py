"""Groups of flags that several commands take. Those of `Options` are made from its fields."""

import dataclasses
import functools
import inspect
import sys
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import kvpass
from kvpass.errors import KVPassError
from kvpass.options import Options
from kvpass.system import garbage
from kvpass.system.garbage import collection_paused
from kvpass.upstream.versions import check_transformers

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from kvpass.weights.checkpoints.checkpoint import Checkpoint

MODEL_HELP = "A hub id, a folder or a .gguf file."
Model = Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP, show_default=False)]
_loading = functools.partial(typer.Option, rich_help_panel="Loading")


@dataclass(frozen=True)
class Loading:
    gguf_file: Annotated[str | None, _loading(metavar="name", help="Which of several GGUF files.")] = None
    adapter: Annotated[
        list[str] | None,
        _loading(
            metavar="name", help="A PEFT adapter's folder or hub id. serve takes several, as [NAME=]ADAPTER."
        ),
    ] = None
    tokenizer: Annotated[
        str | None, _loading(metavar="name", help="A hub id or a folder. By default the checkpoint's.")
    ] = None
    revision: Annotated[str | None, _loading(metavar="name", help="A branch or commit on the hub.")] = None
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], _loading(help="By default the checkpoint's.")
    ] = "auto"
    trust_remote_code: Annotated[
        bool, _loading("--trust-remote-code", help="Run the repository's own code.")
    ] = False
    device: Annotated[str, _loading(metavar="name", help="Such as cuda.")] = "cpu"
    threads: Annotated[
        int | None, _loading(min=1, max=1024, metavar="count", help="By default one for each core.")
    ] = None

    def start(self) -> None:
        """Imports torch and transformers, and sets them up."""
        is_first = "torch" not in sys.modules
        with collection_paused():
            check_transformers()
            _ = kvpass.load  # which imports all the rest
            if is_first:
                garbage.freeze()  # or the collector walks through all of that, until Python has exited
        import torch
        import transformers

        if self.threads:
            torch.set_num_threads(self.threads)
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        try:
            torch.zeros(1, device=self.device).item()
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).partition("\n")[0][:200].rstrip(".")
            raise KVPassError(
                f"--device {self.device} cannot be used ({cause}). Leave it out for the CPU."
            ) from None

    def checkpoint(self, source: str) -> "Checkpoint":
        self.start()
        from kvpass.loading import checkpoint_at

        return checkpoint_at(source, **self._of_checkpoint())

    def optimized(self, source: str, options: Options) -> tuple["PreTrainedModel", "PreTrainedTokenizerBase"]:
        model, processor = self.with_processor(source, options)
        from kvpass.text.images import tokenizer_of

        return model, tokenizer_of(processor)

    def with_processor(
        self, source: str, options: Options, adapters: dict[str, str] | None = None
    ) -> tuple["PreTrainedModel", Any]:
        """Or with its tokenizer, if it takes no images. `adapters` take the place of the flag's."""
        given = self._of_checkpoint(adapters)
        self.start()
        if self.device == "cpu":
            return kvpass.load(source, **given, **vars(options))
        # Weights are packed on the CPU, and move packed.
        model, processor = kvpass.load(
            source, **given, weights=options.weights, weight_memory=options.weight_memory
        )
        return kvpass.optimize(model.to(self.device), **vars(options)), processor

    def original(self, source: str) -> tuple["PreTrainedModel", Any]:
        """With ordinary parameters, even from a quantised checkpoint. With its processor or its tokenizer."""
        checkpoint = self.checkpoint(source)
        from kvpass.loading import unoptimized

        model, tokenizer = (
            kvpass.restore(unoptimized(checkpoint)).to(self.device),
            checkpoint.read_tokenizer(),
        )
        return model, checkpoint.read_processor(tokenizer) or tokenizer

    def _of_checkpoint(self, adapters: dict[str, str] | None = None) -> dict[str, Any]:
        if not adapters and len(self.adapter or ()) > 1:
            raise KVPassError("Only serve takes several adapters. Give one --adapter.")
        names = "gguf_file", "tokenizer", "revision", "dtype", "trust_remote_code"
        return {name: getattr(self, name) for name in names} | {
            "adapter": adapters or next(iter(self.adapter or ()), None)
        }


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Makes a flag of each field of each parameter that is a dataclass."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        p.name: p.annotation for p in parameters if dataclasses.is_dataclass(p.annotation)
    }

    @functools.wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in dataclasses.fields(group)})
        command(**given)

    flat = [p.replace(kind=p.KEYWORD_ONLY) for p in parameters if p.name not in groups]
    flat += [
        inspect.Parameter(f.name, inspect.Parameter.KEYWORD_ONLY, default=f.default, annotation=_flag(f))
        for group in groups.values()
        for f in dataclasses.fields(group)
    ]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run


def _flag(field: dataclasses.Field[Any]) -> Any:
    if typing.get_origin(field.type) is Annotated:
        return field.type
    option = functools.partial(
        typer.Option,
        f"--{field.name.replace('_', '-')}",
        help=field.metadata["help"],
        rich_help_panel="kvpass.Options",
    )
    if isinstance(field.default, bool):
        return Annotated[bool, option()]
    # `Options` itself refuses a wrong value.
    kind = field.metadata.get("kind") or "|".join(filter(None, field.metadata["choices"]))
    value = float if kind == "share" else str
    return Annotated[value | None, option(metavar=kind)]
