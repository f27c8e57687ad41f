"""What this machine is, and the most that it can read and compute."""

import os
import platform
import re
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import platformdirs

# Peers are built once, outside the checkout.
WORK = Path(os.environ.get("KVPASS_PEERS") or platformdirs.user_cache_dir("kvpass-peers"))


@dataclass(frozen=True)
class Ceilings:
    read_gb_s: float
    fp32_gflop_s: float
    bf16_gflop_s: float  # 0 without bf16 dot products


def measure_ceilings(threads: int) -> Ceilings:
    return Ceilings(*map(float, output_of(_ceilings_program(), threads).split()))


def describe_cpu() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", info.read_text(), re.MULTILINE)) if info.exists() else {}
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"


def output_of(*command: object, env: dict[str, str] | None = None) -> str:
    """Runs a command, and stops the benchmark with its last words if it fails."""
    words = list(map(str, command))
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | (env or {}))
    if done.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout


@cache
def _ceilings_program() -> Path:
    WORK.mkdir(parents=True, exist_ok=True)
    source, program = Path(__file__).with_name("ceilings.cpp"), WORK / "ceilings"
    flags = "-O3", "-std=c++17", "-march=native", "-ffp-contract=fast", "-fopenmp"
    output_of(os.environ.get("CXX", "c++"), *flags, source, "-o", program)
    return program
