import dataclasses
import importlib.util
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from kvpass.cli.flags import Loading, Model, with_groups
from kvpass.cli.output import AsJson, log, show
from kvpass.cli.prompt_files import read_corpus
from kvpass.errors import KVPassError
from kvpass.options import Options
from kvpass.upstream.versions import check_transformers

_PLOT_FORMATS = (".png", ".svg", ".pdf")
Results = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    prompt_tokens: Annotated[
        int, typer.Option(min=8, metavar="count", help="For the time to first token.")
    ] = 512
    new_tokens: Annotated[
        int,
        typer.Option("--new-tokens", "--max-new-tokens", min=2, metavar="count", help="For tokens a second."),
    ] = 64
    rounds: Annotated[int, typer.Option(min=1, metavar="count", help="Each figure is their median.")] = 3
    perplexity_tokens: Annotated[int, typer.Option(min=2, metavar="count", help="From the text's start.")] = (
        4096
    )


class _Row(NamedTuple):
    label: str
    unit: float  # of the figure, as it is shown
    less_is_better: bool = True


_ROWS = {
    "ttft_cold_s": _Row("first token, cold (ms)", 1e-3),
    "ttft_warm_s": _Row("first token, warm (ms)", 1e-3),
    "tokens_per_s": _Row("tokens a second", 1, less_is_better=False),
    "memory_bytes": _Row("peak memory (MiB)", 1 << 20),
    "perplexity": _Row("perplexity", 1),
}


@with_groups
def bench(
    model: Model,
    workload: Workload,
    options: Options,
    loading: Loading,
    text: Annotated[
        Path | None,
        typer.Option(metavar="file", help="For prompts and perplexity. By default Python's reference."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="file", help="Draw the figures, as .png, .svg or .pdf.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measures kvpass against unoptimized transformers on this machine, each in a process of its own."""
    if options.parallel:
        raise KVPassError("bench measures one process, and cannot use --parallel. Leave it out.")
    if plot:
        _check_plot(plot := plot.expanduser())
    check_transformers()
    job: dict[str, Any] = {"source": model, "workload": vars(workload), "loading": vars(loading)}
    job |= {"text": text and _text_in(text), "wants_perplexity": text is not None}
    ours = _measure("kvpass", job | {"options": dataclasses.asdict(options)})
    theirs = _measure("transformers", job | {"options": None, "wants_perplexity": "perplexity" in ours})
    result = {"model": model, **vars(workload), "kvpass": ours, "transformers": theirs}
    show(result, _table(model, ours, theirs), as_json)
    if plot:
        _plot(model, ours, theirs, plot)


def _text_in(path: Path) -> str:
    prompts = (entry.prompt for entry in read_corpus(path))
    return "\n".join(p if isinstance(p, str) else "\n".join(m["content"] for m in p) for p in prompts)


def _measure(engine: str, job: dict[str, Any]) -> Results:
    if sys.stderr.isatty():
        log(f"measuring {engine}")
    command = [sys.executable, "-c", _WORKER]
    done = subprocess.run(command, input=json.dumps(job), stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise KVPassError(
            f"Measuring {engine} ended with the status {done.returncode}. Is there memory enough?"
        )
    if "error" in (results := json.loads(done.stdout.splitlines()[-1])):
        raise KVPassError(results["error"])
    return results


# Without the working folder on its path, where any file could pass for a module.
_WORKER = (
    "import sys; sys.path = list(filter(None, sys.path)); from kvpass.cli.bench_worker import main; main()"
)


def _table(model: str, ours: Results, theirs: Results) -> str:
    from rich.console import Console
    from rich.table import Column, Table

    table = Table("", *(Column(name, justify="right") for name in ("transformers", "kvpass", "")), box=None)
    for key, row in _ROWS.items():
        if key in ours:
            ratio = ours[key] / theirs[key]
            gain = f"{1 / ratio if row.less_is_better else ratio:.2f}x as fast"
            remarks = {"memory_bytes": f"{ratio:.2f}x as much", "perplexity": f"{ratio - 1:+.2%}"}
            remark = remarks.get(key, gain)
            table.add_row(row.label, *(_rounded(side[key] / row.unit) for side in (theirs, ours)), remark)
    console = Console(markup=False, highlight=False, color_system=None, width=100)
    with console.capture() as captured:
        console.print(table)
    head = f"{model}: backend {ours['backend']}, {ours['threads']} threads"
    return "\n".join([head, captured.get().rstrip(), *(own["summary"] for own in ours["approximations"])])


def _rounded(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.2f}"


def _check_plot(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise KVPassError("--plot needs matplotlib. Run: pip install 'kvpass[plot]'")
    if path.suffix.lower() not in _PLOT_FORMATS or not path.parent.is_dir() or path.is_dir():
        raise KVPassError(
            f"--plot {path} must be a file in an existing folder, and end in {', '.join(_PLOT_FORMATS)}."
        )


def _plot(model: str, ours: Results, theirs: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = {key: row for key, row in _ROWS.items() if key in ours}
    figure = Figure(figsize=(2.3 * len(rows), 3), layout="constrained")
    figure.suptitle(f"{model}, {ours['backend']}, {ours['threads']} threads", parse_math=False)
    for axes, (key, row) in zip(figure.subplots(1, len(rows)), rows.items(), strict=True):
        values = [side[key] / row.unit for side in (theirs, ours)]
        axes.bar_label(
            axes.bar(["transformers", "kvpass"], values, color=["0.7", "C0"]), list(map(_rounded, values))
        )
        axes.set(title=row.label, yticks=[], ymargin=0.12)
        axes.spines[["top", "left", "right"]].set_visible(False)
    figure.savefig(path)
