from typing import Annotated

import typer

from kvpass.cli.flags import MODEL_HELP, Loading, with_groups
from kvpass.cli.output import AsJson, show
from kvpass.options import Options


@with_groups
def doctor(
    options: Options,
    loading: Loading,
    model: Annotated[str | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    as_json: AsJson = False,
) -> None:
    """Checks this machine, and a model on it, and names the remedy for what is wrong."""
    loading.start()
    from kvpass.cli.checks import of_machine, of_model

    findings = list(of_machine(options, loading))
    if model is not None and all(finding.status != "failed" for finding in findings):
        findings += of_model(model, options, loading)
    is_ok = all(finding.status != "failed" for finding in findings)
    result = {"ok": is_ok, "checks": [finding._asdict() for finding in findings]}
    show(result, "\n".join(map(str, findings)), as_json)
    raise typer.Exit(not is_ok)
