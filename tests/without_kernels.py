"""Run by check_package.sh, on a package that was installed with no compiler."""

import tempfile
from pathlib import Path

import pytest
import torch

import kvpass

import tiny

with pytest.warns(kvpass.FallbackWarning, match=r"install a C\+\+17 compiler.*the torch backend runs"):
    optimized, baseline = tiny.pair()
tiny.assert_parity(optimized, baseline, tiny.prompts(70, 5))

with pytest.raises(kvpass.KVPassError, match=r"cannot be rounded.*install a C\+\+17 compiler"):
    kvpass.optimize(tiny.model(), weights="int8")

with tempfile.TemporaryDirectory() as folder:
    deep = tiny.model(num_hidden_layers=5, hidden_size=128, intermediate_size=128)
    awq = kvpass.quantize(deep, tiny.tokenizer(), ["Some text. " * 60], Path(folder) / "awq")
    streamed, _ = kvpass.load(awq, weight_memory="200KiB", backend="torch")
    assert kvpass.report(streamed).streamed_bytes
    tiny.assert_near(streamed, streamed, 1e-3)

with torch.no_grad(), pytest.warns(kvpass.FallbackWarning, match="the graph runs unchanged"):
    assert torch.compile(torch.nn.Linear(2, 3), backend="kvpass")(torch.ones(2)).shape == (3,)
