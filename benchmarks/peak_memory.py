"""In a process of its own: the time and the peak memory of one `kvpass.load`, as JSON."""

import json
import re
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401 (lazy imports are imports too)

import kvpass
from kvpass.weights.packed_tensor import contents_of


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    source, options, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    imports, start = _status("VmRSS"), time.perf_counter()
    model, _ = kvpass.load(source, **json.loads(options))
    seconds, largest = time.perf_counter() - start, max(model.parameters(), key=torch.numel)
    # The largest tensor as its file has it: 16 bits a weight, unless it was quantised there.
    one_tensor = 2 * largest.numel() if "weights" in options else contents_of(largest).nbytes
    print(json.dumps({"seconds": seconds, "peak": _status("VmHWM") - imports, "one_tensor": one_tensor}))
