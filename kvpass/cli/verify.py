from pathlib import Path
from typing import Annotated

import typer

import kvpass
from kvpass.cli.flags import Loading, Model, with_groups
from kvpass.cli.output import AsJson, show
from kvpass.cli.prompt_files import Entry, is_json_lines, read_json_lines, read_prompt
from kvpass.options import Options


@with_groups
def verify(
    model: Model,
    options: Options,
    loading: Loading,
    file: Annotated[
        Path | None,
        typer.Option(
            "--file", "-f", metavar="file", help="A prompt, or JSON Lines of them, for the built-in ones."
        ),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, metavar="count", help="For each prompt.")] = 32,
    as_json: AsJson = False,
) -> None:
    """Compares the answers with unoptimized transformers', cold and on a cache hit."""
    entries = file and (read_json_lines(file) if is_json_lines(file) else [Entry(read_prompt(file))])
    loaded, tokenizer = loading.optimized(model, options)
    baseline = loading.original(model)[0] if options.weights else None
    prompts = [entry.prompt for entry in entries] if entries else None
    verdict = kvpass.verify(loaded, tokenizer, prompts, baseline, max_new_tokens=max_new_tokens)
    show(verdict.to_dict(), verdict, as_json)
    raise typer.Exit(not verdict.ok)
