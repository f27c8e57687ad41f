import importlib.metadata

import pytest

import kvpass
from kvpass.upstream.versions import MIN_TRANSFORMERS


def test_the_version_that_is_checked_is_the_one_that_is_required():
    [wanted] = (line for line in importlib.metadata.requires("kvpass") if line.startswith("transformers"))
    assert f">={MIN_TRANSFORMERS}" in wanted


@pytest.mark.parametrize("installed", ["4.57.1", "5.2.0", "5.16.1.dev0"])
def test_an_older_transformers_is_refused_at_the_first_use(monkeypatch, installed):
    monkeypatch.setattr("transformers.__version__", installed)
    monkeypatch.delitem(vars(kvpass), "optimize", raising=False)
    with pytest.raises(kvpass.KVPassError, match=f"needs transformers 5.17 or later, but {installed} is"):
        kvpass.optimize(None)
