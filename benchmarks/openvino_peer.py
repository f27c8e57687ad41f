"""OpenVINO GenAI, in an environment and a process of its own, as its exporter pins an older transformers."""

import atexit
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from benchmarks.machine import WORK, folder_of, output_of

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
        self.decode(2)

    def first_token(self, prompt: list[int]) -> float:
        return self._call(prompt, 1, True)[1]

    def decode(self, tokens: int) -> float:
        return self.decode_after(random.choices(range(1000), k=8), tokens)

    def decode_after(self, prompt: list[int], tokens: int) -> float:
        count, seconds = self.reply(prompt, tokens + 1, ignore_eos=True)
        return count / seconds

    def reply(self, prompt: list[int], most_tokens: int, ignore_eos: bool = False) -> tuple[int, float]:
        tokens, seconds, first_token = self._call(prompt, most_tokens, ignore_eos)
        return tokens - 1, seconds - first_token

    def _call(self, *arguments: object) -> tuple[int, float, float]:
        """The new tokens, the call's seconds, and by its own clock those to the first token."""
        print(json.dumps(arguments), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def _export(source: str, weights: str) -> Path:
    target = WORK / f"{source.strip('/').replace('/', '--')}.{weights}.openvino"
    if not target.exists():
        print(f"Exporting the model to {target}, once.", file=sys.stderr)
        _install()
        folder, partial = folder_of(source), target.with_suffix(".partial")
        export = (
            _ENVIRONMENT / "bin" / "optimum-cli",
            "export",
            "openvino",
            "--task",
            "text-generation-with-past",
        )
        # Its default groups of 128 do not divide every model's rows.
        groups = ("--group-size", 64, "--ratio", 1.0) if weights == "int4" else ()
        output_of(*export, "-m", folder, "--weight-format", weights, *groups, partial, env=_NO_TELEMETRY)
        shutil.move(partial, target)
    return target


def _install() -> None:
    if not (done := _ENVIRONMENT / "installed").exists():
        output_of(sys.executable, "-m", "venv", _ENVIRONMENT)
        packages = (
            f"torch=={torch.__version__.partition('+')[0]}",
            "openvino-genai",
            "optimum-intel[openvino]",
        )
        output_of(_PYTHON, "-m", "pip", "install", *packages)
        output_of(_PYTHON, "-m", "pip", "uninstall", "-y", "torchvision")  # it may not match that torch
        done.touch()
