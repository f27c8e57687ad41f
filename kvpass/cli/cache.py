"""`kvpass cache`: what is kept on disk. Memory ends with each command's process."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

import kvpass
from kvpass.cli.flags import Loading, Model, with_groups
from kvpass.cli.output import AsJson, show
from kvpass.cli.prompting import Prompting, check_arguments
from kvpass.errors import KVPassError
from kvpass.options import Options
from kvpass.runtime.cache.tiers.folder import Folder
from kvpass.system import home
from kvpass.system.sizes import format_size

app = typer.Typer(help="Inspects, fills or empties what is kept on disk.")


@app.command()
def stats(
    cache_dir: Annotated[Path | None, typer.Option(metavar="folder", help="A folder of KV.")] = None,
    as_json: AsJson = False,
) -> None:
    """Shows the size of a KV folder, and of the plans, checks, trials, weights and bases in KVPASS_HOME."""
    sizes = {"kv": [file.size for file in _folder(cache_dir).files()]} if cache_dir else {}
    sizes |= {store: list(_stored(store).values()) for store in home.STORES}
    _show_sizes(sizes, cache_dir, "", as_json)


@app.command()
@with_groups
def warm(
    model: Model,
    prompting: Prompting,
    options: Options,
    loading: Loading,
    cache_salt: Annotated[
        str | None, typer.Option(metavar="text", help="Only calls with this salt will find it.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Computes prompts' KV into --cache-dir, for later runs with the same model and options."""
    if options.cache_dir is None:
        raise KVPassError("Without a folder the KV would end with this command. Pass --cache-dir.")
    check_arguments(cache_salt)
    is_system_alone = prompting.system is not None and prompting == Prompting(system=prompting.system)
    entries = (dataclasses.replace(prompting, prompt=" ") if is_system_alone else prompting).read()
    loaded, tokenizer = loading.optimized(model, options)
    if (report := kvpass.report(loaded)).backend == "transformers":
        raise KVPassError(f"This model has no KV cache to warm: {report.fallbacks[0]}.")
    handle = kvpass.cache(loaded)
    for prompt in [prompting.tokens_of(entry, tokenizer) for entry in entries]:
        handle.warm(prompt, cache_salt=cache_salt)
        handle.flush()
    if (figures := handle.stats()).disk_errors:
        raise KVPassError(f"Not all KV could be written to {options.cache_dir}. See the warning above.")
    show(figures.to_dict(), figures, as_json)


@app.command()
@with_groups
def clear(
    options: Options,
    loading: Loading,
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="Only its KV, with these options.")
    ] = None,
    clears_home: Annotated[
        bool, typer.Option("--home", help="Remove the plans, checks, trials, packed weights and bases.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Removes the KV in --cache-dir, and no other file there."""
    if options.cache_dir is None and (model or not clears_home):
        raise KVPassError("There is nothing to clear. Pass --cache-dir for KV, or --home for KVPASS_HOME.")
    removed = {}
    if options.cache_dir is not None:
        folder = _folder(Path(options.cache_dir))
        before = {file.path: file.size for file in folder.files()}
        if before and model:
            kvpass.cache(loading.optimized(model, options)[0]).clear()
        elif not model and folder.path.exists():
            folder.clear()
        removed["kv"] = [size for path, size in before.items() if not path.exists()]
    for store in home.STORES if clears_home else ():
        files = _stored(store)
        removed[store] = list(files.values())
        for path in files:
            path.unlink(missing_ok=True)
    _show_sizes(removed, options.cache_dir, "removed ", as_json)


def _folder(cache_dir: Path) -> Folder:
    if not (path := cache_dir.expanduser()).is_dir():
        raise KVPassError(f"There is no folder {path}. Give the --cache-dir that the model was run with.")
    return Folder(path, cap=0)


def _stored(store: str) -> dict[Path, int]:
    files = home.own_files(home.folder(store), home.STORES[store])
    return {path: status.st_size for path, status in files.items()}


def _show_sizes(sizes: dict[str, list[int]], cache_dir: object, verb: str, as_json: bool) -> None:
    result, lines = {}, []
    for name, own in sizes.items():
        folder = cache_dir if name == "kv" else home.folder(name)
        result[name] = {"folder": str(folder), "files": len(own), "bytes": sum(own)}
        lines.append(f"{name:<9}{verb}{len(own)} files, {format_size(sum(own))}, in {folder}")
    show(result, "\n".join(lines), as_json)
