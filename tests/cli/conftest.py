import json
import sys
from typing import NamedTuple

import pytest

from kvpass.cli import main


class Done(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def results(self):
        assert (self.status, self.err) == (0, "")
        return [json.loads(line) for line in self.out.split("\n")[:-1]]


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    def run(*arguments, stdin=b""):
        (tmp_path / "stdin").write_bytes(stdin)
        with (tmp_path / "stdin").open() as file, pytest.raises(SystemExit) as ending:
            monkeypatch.setattr(sys, "stdin", file)
            main(list(map(str, arguments)))
        return Done(ending.value.code, *capsys.readouterr())

    return run
