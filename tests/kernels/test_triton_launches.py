"""Triton's real compiler and launchers, against a driver that checks each launch for a GPU's limits."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is an ELF library")
GENERATIONS = 80, 86, 89, 90, 100, 120
MODELS = [
    *("Llama-3.2-1B", "Llama-3.1-8B", "SmolLM2-360M", "Qwen2.5-7B", "Gemma-3-4B", "Phi-3.5-mini"),
    *("Qwen3-30B-A3B", "gpt-oss-20b", "DeepSeek-V2-Lite", "Qwen3.5-9B"),
    *(
        "Gemma-3-4B:float32",
        "DeepSeek-V2-Lite:float32",
        "Llama-3.1-8B:float16:int4",
        "Gemma-3-4B:bfloat16:int8",
    ),
]


def launched(capability, *subjects):
    # In a process of its own, as here the kernels may be interpreted ones.
    command = [sys.executable, Path(__file__).with_name("stand_in"), str(capability), *subjects]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TRITON_INTERPRET": "0"})
    assert done.returncode == 0, done.stderr
    facts = json.loads(done.stdout)
    assert facts["replays"] and not facts["errors"] and not facts["untried"]
    assert [kernel for kernel in facts["kernels"] if kernel["products_kept"] < kernel["products"]] == []
    return facts


# sm_120 has both the least shared memory and dependent launch.
@pytest.mark.parametrize(
    "capability",
    [pytest.param(each, marks=[pytest.mark.generations] * (each != 120)) for each in GENERATIONS],
)
def test_every_kernel_launches_within_the_limits_of(capability):
    from kvpass.kernels.triton import table

    facts = launched(capability, "products", "rowwise", "attention", "recurrent")
    assert set(facts["ops"]) == {op.name for op in table.KERNELS}
    sources = (path.read_text() for path in Path(table.__file__).parent.glob("*.py"))
    names = {kernel["kernel"] for kernel in facts["kernels"]}
    assert len(names) == sum(source.count("@triton.jit") for source in sources)


@pytest.mark.generations
@pytest.mark.parametrize("capability", GENERATIONS)
@pytest.mark.parametrize("model", MODELS)
def test_a_popular_models_steps_launch_within_the_limits_of(model, capability):
    assert {"_attend", "_linear"} <= {kernel["kernel"] for kernel in launched(capability, model)["kernels"]}
