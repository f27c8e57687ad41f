"""The `kvpass` command, which docs/reference/cli.md describes. Each subcommand has a file.

torch and transformers are imported inside functions, so that `--help` and a mistyped flag answer at once.
"""

from kvpass.cli.app import main

__all__ = ["main"]
