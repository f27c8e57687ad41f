"""Gathers the commands, and turns whatever goes wrong into one line."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

import kvpass
from kvpass.cli import bench, cache, chat, doctor, generate, quantize, serve, verify
from kvpass.cli.output import log, warnings_as_lines

_INTERRUPTED, _BROKEN_PIPE = 130, 141  # as a shell reports those signals

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
app.command()(generate.generate)
app.command()(chat.chat)
app.command()(serve.serve)
app.command()(doctor.doctor)
app.command()(bench.bench)
app.command()(verify.verify)
app.command()(quantize.quantize)
app.add_typer(cache.app, name="cache")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"kvpass {kvpass.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Runs Hugging Face causal LMs as fast as a dedicated engine, with the same answers."""


def main(arguments: Sequence[str] | None = None, name: str = "kvpass") -> NoReturn:
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with warnings_as_lines():
            status = typer.main.get_command(app).main(arguments, name, standalone_mode=False)
        sys.stdout.flush()
    except typer.TyperException as error:
        command = getattr(getattr(error, "ctx", None), "command_path", name)
        _fail(f"{error.format_message().rstrip('.')}. See '{command} --help'.", error.exit_code)
    except (KeyboardInterrupt, typer.Abort):
        status = _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at its exit
        status = _BROKEN_PIPE
    except (kvpass.KVPassError, OSError) as error:
        _fail(str(error))
    except Exception as error:
        if os.environ.get("KVPASS_DEBUG"):
            raise
        _fail(f"{type(error).__name__}: {str(error).rstrip('.')}. KVPASS_DEBUG=traceback shows where.")
    sys.exit(status or 0)


def _fail(message: str, status: int = 1) -> NoReturn:
    log(f"error: {message}")
    sys.exit(status)
