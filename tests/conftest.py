import dataclasses
import functools
import gc
import importlib.util
import os
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import settings

from kvpass.runtime.speculation.step_costs import StepCosts
from kvpass.weights import written_pages

HAS_TRITON = importlib.util.find_spec("triton") is not None
if HAS_TRITON and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import interpreter_builder

    # These checks take 40% of the interpreter's time, and it ignores what they find.
    interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()


def pytest_configure():
    paths = os.environ.get("PYTHONPATH"), str(Path(__file__).parent)  # for its sitecustomize.py
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def pytest_collection_modifyitems(config, items):
    """Those for each generation of GPUs compile for an hour, and so run only if `-m` names them."""
    if "generations" not in config.option.markexpr:
        items[:] = [item for item in items if not item.get_closest_marker("generations")]


def pytest_collection_finish():
    """Else each full collection walks through all that torch and transformers have imported."""
    gc.freeze()
    gc.set_threshold(700)  # Python's own, as some tests measure memory


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    if item.get_closest_marker("triton") and not HAS_TRITON:
        pytest.skip("Triton is not installed")


@pytest.fixture(autouse=True, scope="session")
def private_plan_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVPASS_HOME", str(tmp_path_factory.mktemp("kvpass")))
        patch.delenv("KVPASS_DEBUG", raising=False)
        patch.setenv("OMP_NUM_THREADS", "1")  # for the processes that tests start: see `one_thread`
        yield


@pytest.fixture(autouse=True, scope="session")
def untrimmed_heap():
    """After a streamed model has trimmed it, later tests would count reused pages as growth."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvpass.compiler.compile.trim_heap", lambda: None)
        yield


@pytest.fixture(autouse=True, scope="session")
def every_thread_that_is_asked_for():
    """Else a test of three threads would run on fewer where cores are few or busy."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kvpass.kernels.cpu.threads.usable_cpus", lambda: 4096)
        patch.setattr("kvpass.kernels.cpu.contention._USUAL_WAITING", 4096)
        yield


@pytest.fixture(autouse=True)
def one_thread():
    """xdist has a worker on every core. Tests of threading ask for more themselves."""
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_trials_in_the_interpreter(request, monkeypatch):
    """They would take longer than most tests. With KVPASS_TEST_TRIALS=1, and on a GPU, all have them."""
    is_spared = not (request.node.get_closest_marker("trials") or os.environ.get("KVPASS_TEST_TRIALS"))
    if request.node.get_closest_marker("triton") and is_spared and not torch.cuda.is_available():
        monkeypatch.setattr("kvpass.kernels.triton.trial.passes", lambda *_: True)


@pytest.fixture
def captures(monkeypatch, tmp_path):
    """An empty plan cache, and a list that grows whenever a plan is made."""
    from kvpass.compiler import compile as compiler

    monkeypatch.setenv("KVPASS_HOME", str(tmp_path))
    seen = []
    original = compiler.lower
    monkeypatch.setattr(compiler, "lower", lambda graph: seen.append(len(graph.nodes)) or original(graph))
    return seen


@pytest.fixture(params=["MarkedPages", "CopiedPages", "hashes"])
def watching(request, monkeypatch):
    """Each way of noticing a write to a weight."""
    ways = [way for way in written_pages._WAYS if way.__name__ == request.param]
    monkeypatch.setattr(written_pages, "_WAYS", ways)
    monkeypatch.setattr(written_pages, "_watches", weakref.WeakSet())
    tables = functools.cache(written_pages._page_tables.__wrapped__)
    monkeypatch.setattr(written_pages, "_page_tables", tables)
    if ways and tables() is None:
        pytest.skip("this system's page tables do not show it")
    return request.param


@pytest.fixture
def cheap_nodes(monkeypatch):
    """Drafts then depend on no clock: a step seems to take an hour, and a node next to nothing."""

    def record(costs, nodes, seconds):
        costs.steps, costs.base_seconds = costs.steps + 1, 3600.0

    monkeypatch.setattr(StepCosts, "record", record)
    monkeypatch.setattr(StepCosts, "factors", lambda costs: [0.0, *(1 + n / 1000 for n in range(14))])
