import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
# What one program may use, from NVIDIA's table of compute capabilities.
SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}


@pytest.mark.parametrize(
    ("capability", "limit"),
    [pytest.param(80, SHARED_BYTES[80], marks=pytest.mark.slow), (90, SHARED_BYTES[90])],
)
def test_every_kernel_compiles_within_the_shared_memory_of(capability, limit):
    from kvpass.kernels.triton import linear
    from kvpass.kernels.triton.program import TritonProgram

    # In a process of its own, as here the kernels may be interpreted ones.
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), str(capability), str(limit)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"TRITON_INTERPRET": "0"})
    assert done.returncode == 0, done.stderr
    kernels = list(map(json.loads, done.stdout.splitlines()))
    assert all(kernel["binary"] > 0 and kernel["shared"] <= limit for kernel in kernels)
    assert [kernel for kernel in kernels if kernel["products_kept"] < kernel["products"]] == []

    assert {kernel["op"] for kernel in kernels} == {op.name for op in TritonProgram.kernels} | {"digest"}
    sources = (path.read_text() for path in Path(linear.__file__).parent.glob("*.py"))
    assert len({kernel["kernel"] for kernel in kernels}) == sum(
        source.count("@triton.jit") for source in sources
    )
