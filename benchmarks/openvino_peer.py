"""OpenVINO GenAI, in an environment and a process of its own, as its exporter pins an older transformers."""

import atexit
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from transformers.utils import cached_file

from benchmarks.machine import WORK, output_of

_ENVIRONMENT = WORK / "openvino"
_PYTHON = _ENVIRONMENT / "bin" / "python"
_NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}


class OpenVino:
    """With its defaults, which include prefix reuse and an 8-bit cache."""

    def __init__(self, source: str, weights: str, threads: int) -> None:
        self.name = f"OpenVINO GenAI {weights}"
        command = [
            _PYTHON,
            Path(__file__).with_name("openvino_worker.py"),
            _export(source, weights),
            str(threads),
        ]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | _NO_TELEMETRY
        )
        atexit.register(self.close)
        self.first_token([1])

    def first_token(self, prompt: list[int]) -> float:
        print(json.dumps(prompt), file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def _export(source: str, weights: str) -> Path:
    target = WORK / f"{source.strip('/').replace('/', '--')}.{weights}.openvino"
    if not target.exists():
        print(f"Installing OpenVINO in {WORK} and exporting the model, once.", file=sys.stderr)
        output_of(sys.executable, "-m", "venv", _ENVIRONMENT)
        packages = (
            f"torch=={torch.__version__.partition('+')[0]}",
            "openvino-genai",
            "optimum-intel[openvino]",
        )
        output_of(_PYTHON, "-m", "pip", "install", *packages)
        output_of(_PYTHON, "-m", "pip", "uninstall", "-y", "torchvision")  # it may not match that torch
        folder, partial = Path(cached_file(source, "config.json")).parent, target.with_suffix(".partial")
        export = (
            _ENVIRONMENT / "bin" / "optimum-cli",
            "export",
            "openvino",
            "--task",
            "text-generation-with-past",
        )
        output_of(*export, "-m", folder, "--weight-format", weights, partial, env=_NO_TELEMETRY)
        shutil.move(partial, target)
    return target
