"""What this machine is, and the most that it can read and compute."""

import ctypes
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

import platformdirs

from benchmarks import avx2

# Peers are built once, outside the checkout.
WORK = Path(os.environ.get("KVPASS_PEERS") or platformdirs.user_cache_dir("kvpass-peers"))


class Ceilings:
    """Samples the machine's limits. A shared machine's swing by the second, so sample beside the work."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._reads: dict[int, list[float]] = {0: [], 1: [], 2: []}  # by the way of reading
        self._peaks: list[float] = []
        self._byte_peaks: list[float] = []

    def sample_reads(self) -> None:
        for way, rates in self._reads.items():
            rates.append(_library().read_gb_s(self._threads, way))

    def sample_all(self) -> None:
        self.sample_reads()
        for _ in range(3):
            self._peaks.append(_library().peak_gflop_s(self._threads))
            self._byte_peaks.append(_library().peak_byte_gop_s(self._threads))

    @property
    def read_gb_s(self) -> float:
        """Of the best way to read, averaged over time as a decode rate is."""
        return max(map(harmonic_mean, self._reads.values()))

    @property
    def gflop_s(self) -> float:
        return harmonic_mean(self._peaks)

    @property
    def byte_gop_s(self) -> float:
        return harmonic_mean(self._byte_peaks)


def describe_cpu() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", info.read_text(), re.MULTILINE)) if info.exists() else {}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"


def folder_of(model: str) -> Path:
    """With its weights and tokenizer, which are fetched as transformers does it, file by file."""
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.utils import cached_file

    AutoTokenizer.from_pretrained(model)
    AutoModelForCausalLM.from_pretrained(model)  # which only maps them
    return Path(cached_file(model, "config.json")).parent


def output_of(*command: object, env: dict[str, str] | None = None) -> str:
    """Runs a command, and stops the benchmark with its last words if it fails."""
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | (env or {}))
    if done.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout


def seconds_to_output(command: Sequence[object]) -> float:
    """Offline, as the hub's answers are no engine's time."""
    words, start = list(map(str, command)), time.perf_counter()
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(words, env=os.environ | {"HF_HUB_OFFLINE": "1"}, **streams) as process:
        has_spoken, seconds = bool(process.stdout.read(1)), time.perf_counter() - start
        process.stdout.read()
    if process.returncode or not has_spoken:
        raise SystemExit(f"{' '.join(words)} failed.")
    return seconds


def figures_of(module: str, *arguments: object, **env: str) -> dict[str, Any]:
    """What another module of this folder prints as JSON, in a process of its own."""
    return json.loads(output_of(sys.executable, "-m", f"benchmarks.{module}", *arguments, env=env))


@cache
def _library() -> ctypes.CDLL:
    WORK.mkdir(parents=True, exist_ok=True)
    source, target = Path(__file__).with_name("ceilings.cpp"), WORK / "ceilings.so"
    cpu = "haswell" if avx2.is_held() else "native"
    flags = "-O3", "-std=c++17", f"-march={cpu}", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"
    output_of(os.environ.get("CXX", "c++"), *flags, source, "-o", target)
    library = ctypes.CDLL(str(target))
    for function in (library.read_gb_s, library.peak_gflop_s, library.peak_byte_gop_s):
        function.restype = ctypes.c_double
    return library
