import pytest
import torch
import transformers
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()


@pytest.fixture(autouse=True, scope="session")
def private_plan_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVPASS_HOME", str(tmp_path_factory.mktemp("kvpass")))
        patch.delenv("KVPASS_DEBUG", raising=False)
        yield


@pytest.fixture(autouse=True)
def one_thread():
    """xdist has a worker on every core. Tests of threading ask for more themselves."""
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def captures(monkeypatch, tmp_path):
    """An empty plan cache, and a list that grows whenever a model is captured."""
    from kvpass import compiler

    monkeypatch.setenv("KVPASS_HOME", str(tmp_path))
    seen = []
    original = compiler.capture
    monkeypatch.setattr(compiler, "capture", lambda model: seen.append(type(model)) or original(model))
    return seen
