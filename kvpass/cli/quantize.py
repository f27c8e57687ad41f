from pathlib import Path
from typing import Annotated, Literal

import typer

import kvpass
from kvpass.cli.flags import Loading, Model, with_groups
from kvpass.cli.output import AsJson, show
from kvpass.cli.prompt_files import read_corpus
from kvpass.errors import KVPassError
from kvpass.system.sizes import format_size


@with_groups
def quantize(
    model: Model,
    loading: Loading,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="folder", help="A new or empty one.")],
    text: Annotated[
        Path,
        typer.Option(
            "--text",
            "--calibration",
            metavar="file",
            help="Text or JSON Lines like what the model will be given.",
        ),
    ],
    group_size: Annotated[
        Literal[32, 64, 128] | None, typer.Option(help="By default the largest that fits.")
    ] = None,
    max_tokens: Annotated[
        int, typer.Option(min=1, metavar="count", help="Of the text, to calibrate on.")
    ] = 16384,
    as_json: AsJson = False,
) -> None:
    """Writes the model as an AWQ int4 checkpoint."""
    if loading.adapter:
        raise KVPassError(
            "A checkpoint holds no adapter. Quantize the base, and give --adapter where you run it."
        )
    texts = [entry.prompt for entry in read_corpus(text)]
    folder = kvpass.quantize(
        *loading.original(model), texts, out, group_size=group_size, max_tokens=max_tokens
    )
    size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    summary = f"Wrote {format_size(size)} of weights to {folder}"
    show({"folder": str(folder), "weight_bytes": size}, summary, as_json)
