"""Really starts several processes, which talk over loopback."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "CUDA_VISIBLE_DEVICES": ""}


def run(*arguments, **environment):
    """The output of a module or script, which has to succeed."""
    environment = os.environ | ENVIRONMENT | environment
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env={name: value for name, value in environment.items() if not name.startswith("PYTEST_")},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5000:]
    return done.stdout


def torchrun(ranks, *arguments, **environment):
    rendezvous = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    return run(
        "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={ranks}", *arguments, **environment
    )
