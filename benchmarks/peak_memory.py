"""In a process of its own: the time and the peak memory of one `kvpass.load`, as JSON.

With a prompt's length as a fourth argument, also the peak after a reply to it.
"""

import json
import re
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM  # noqa: F401 (lazy imports are imports too)

import kvpass
from kvpass.weights.read_only import contents_of


def memory_status(field: str) -> int:
    """In bytes. VmRSS, and its peak VmHWM, count mapped pages too."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    source, options, threads, *prompt = sys.argv[1:]
    torch.set_num_threads(int(threads))
    imports, start = memory_status("VmRSS"), time.perf_counter()
    model, _ = kvpass.load(source, **json.loads(options))
    seconds, largest = time.perf_counter() - start, max(model.parameters(), key=torch.numel)
    # The largest tensor as its file has it: 16 bits a weight, unless it was quantised there.
    one_tensor = 2 * largest.numel() if "weights" in options else contents_of(largest).nbytes
    figures = {"seconds": seconds, "peak": memory_status("VmHWM") - imports, "one_tensor": one_tensor}
    if prompt:
        # It repeats itself, so that drafts grow large too.
        model.generate(torch.arange(int(prompt[0]))[None] % 100 + 100, max_new_tokens=96, eos_token_id=None)
        figures |= {
            "peak_in_use": memory_status("VmHWM") - imports,
            "kv": kvpass.cache(model).stats().memory_bytes,
        }
    print(json.dumps(figures))
