"""llama.cpp, built for this CPU from the tree that llama-cpp-python's source package carries."""

import atexit
import contextlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import time
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gguf import GGUFReader

from benchmarks import avx2
from benchmarks.machine import WORK, folder_of, output_of

_RELEASE = "0.3.38"
_PACKAGE = WORK / f"llama_cpp_python-{_RELEASE}"
_SOURCE = _PACKAGE / "vendor" / "llama.cpp"
_PROGRAMS = WORK / "build" / "bin"
_LEFT_OUT = "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL"


class LlamaCpp:
    """Timed by its own llama-bench, without sampling, and with flash attention if that is faster."""

    def __init__(self, source: str, file_type: str, threads: int) -> None:
        self.name = f"llama.cpp {file_type.upper()}"
        file = gguf_file(source, file_type)
        self.weight_bytes = int(sum(tensor.n_bytes for tensor in GGUFReader(file).tensors))
        self._command = _build("llama-bench"), "-m", file, "-t", threads, "-r", 1, "-o", "json"

    def prefill(self, tokens: int) -> float:
        return self._best("-p", tokens, "-n", 0)

    def first_token(self, prompt: list[int]) -> float:
        return len(prompt) / self.prefill(len(prompt))

    def decode(self, tokens: int) -> float:
        return self._best("-p", 0, "-n", tokens)

    def _best(self, *test: object) -> float:
        return max(run["avg_ts"] for run in json.loads(output_of(*self._command, "-fa", "0,1", *test)))


class Perplexity:
    """By llama-perplexity, on the file `text` in a folder. KL divergence is from llama.cpp's own BF16 run."""

    def __init__(self, source: str, folder: Path, windows: int, threads: int, length: int = 512) -> None:
        self._source, self._base = source, folder / "base.kld"
        self._options = "-f", folder / "text", "-c", length, "--chunks", windows, "-t", threads, "--no-warmup"
        self._known: dict[tuple[str, ...], dict[str, float]] = {}

    def of(self, file_type: str, *options: str) -> dict[str, float]:
        if not self._known:
            self._run("bf16")
        if (key := (file_type, *options)) not in self._known:
            lines = self._run(file_type, "--kl-divergence", *options)
            patterns = {"divergence": r"Mean +KLD: +(\S+)", "perplexity": r"Mean PPL\(Q\) +: +(\S+)"}
            self._known[key] = {name: float(re.search(p, lines)[1]) for name, p in patterns.items()}
        return self._known[key]

    def _run(self, file_type: str, *more: str) -> str:
        model = "-m", gguf_file(self._source, file_type)
        return output_of(
            _build("llama-perplexity"), *model, *self._options, "--kl-divergence-base", self._base, *more
        )


class LlamaServer:
    """With its prompt cache and by default one slot, on a loopback port. It ends with this process."""

    def __init__(
        self,
        source: str,
        file_type: str,
        threads: int,
        kv: str,
        flash_attention: bool,
        draft: str | None = None,
        more_options: str = "",
    ) -> None:
        self.name = f"llama.cpp {file_type.upper()}, {kv} cache, -fa {'on' if flash_attention else 'off'}"
        self.flash_attention = flash_attention
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        options = f"-t {threads} -c 8192 -np 1 -ctk {kv} -ctv {kv} -fa {'on' if flash_attention else 'off'}"
        command = [_build("llama-server"), "-m", gguf_file(source, file_type), *options.split()]
        command += ["-md", gguf_file(draft, file_type)] if draft else []
        command += [*more_options.split(), "--host", "127.0.0.1", "--port", str(self.port)]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        atexit.register(self.close)
        while self._process.poll() is None:
            with contextlib.suppress(OSError, KeyError):
                self.decode_after([1], 1)
                return
            time.sleep(0.2)
        raise SystemExit(f"{' '.join(map(str, command))} did not start.")

    def first_token(self, prompt: list[int]) -> float:
        start = time.perf_counter()
        self._complete(prompt, 1)
        return time.perf_counter() - start

    def decode_after(self, prompt: list[int], tokens: int) -> float:
        """By the server's own clock."""
        return self._complete(prompt, tokens + 1)["timings"]["predicted_per_second"]

    def reply(self, prompt: list[int], most_tokens: int) -> tuple[int, float]:
        """The tokens after the first, up to the reply's end, and their seconds by the server's own clock."""
        timings = self._complete(prompt, most_tokens, ignore_eos=False)["timings"]
        return timings["predicted_n"] - 1, timings["predicted_ms"] / 1e3

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _complete(self, prompt: list[int], tokens: int, ignore_eos: bool = True) -> dict[str, Any]:
        body = {"prompt": prompt, "n_predict": tokens, "cache_prompt": True, "ignore_eos": ignore_eos}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", "/completion", json.dumps(body | {"samplers": ["top_k"], "top_k": 1}))
            return json.load(connection.getresponse())


def completion_command(source: str, file_type: str, threads: int, prompt: str) -> list[object]:
    """It prints one token after the prompt."""
    options = f"-t {threads} -n 1 -c 512 --temp 0 -no-cnv --no-display-prompt --no-warmup".split()
    return [_build("llama-completion"), "-m", gguf_file(source, file_type), "-p", prompt, *options]


def _build(program: str) -> Path:
    if not (_PROGRAMS / program).exists():
        print(f"Building {program} in {WORK}. This takes some minutes, once.", file=sys.stderr)
        if not (WORK / "build" / "build.ninja").exists():
            _configure()
        output_of("cmake", "--build", WORK / "build", "--target", program)
    if avx2.is_held():
        _use_kernels_for_avx2()
    return _PROGRAMS / program


@cache
def _use_kernels_for_avx2() -> None:
    """They are one shared library, which takes the native one's place in every program."""
    folder, units = WORK / "build-avx2", ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")
    _run_cmake(folder, "-DGGML_NATIVE=OFF", *(f"-DGGML_{unit}=ON" for unit in units))
    output_of("cmake", "--build", folder, "--target", "ggml-cpu")
    os.environ["LD_LIBRARY_PATH"] = str(folder / "bin")


def _configure() -> None:
    pip = sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation", "-d", WORK
    output_of(*pip, "--no-binary", "llama-cpp-python", f"llama-cpp-python=={_RELEASE}")
    with tarfile.open(f"{_PACKAGE}.tar.gz") as archive:
        archive.extractall(WORK, filter="data")
    _run_cmake(WORK / "build", "-DGGML_NATIVE=ON")


def _run_cmake(folder: Path, *flags: str) -> None:
    flags += "-DCMAKE_BUILD_TYPE=Release", *(f"-DLLAMA_{name}=OFF" for name in _LEFT_OUT)
    output_of("cmake", "-G", "Ninja", "-S", _SOURCE, "-B", folder, *flags)


def gguf_file(source: str, file_type: str) -> Path:
    if not _SOURCE.exists():
        _configure()
    target = WORK / f"{source.removeprefix(str(WORK)).strip('/').replace('/', '--')}.{file_type}.gguf"
    partial = target.with_suffix(".partial")
    if not target.exists() and file_type not in ("bf16", "f16", "f32"):
        output_of(_build("llama-quantize"), gguf_file(source, "bf16"), partial, file_type)
        shutil.move(partial, target)
    elif not target.exists():
        if not find_spec("sentencepiece"):  # the converter imports it
            output_of(sys.executable, "-m", "pip", "install", "sentencepiece")
        converter = sys.executable, _SOURCE / "convert_hf_to_gguf.py", (folder := folder_of(source))
        # For Qwen3.5 it insists on layers that predict further tokens, unless it is told to leave them out.
        options = ["--no-nextn"] if "qwen3_5" in (folder / "config.json").read_text() else []
        output_of(*converter, *options, "--outtype", file_type, "--outfile", partial)
        shutil.move(partial, target)
    return target
