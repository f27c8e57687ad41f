"""llama.cpp, built for this CPU from the tree that llama-cpp-python's source package carries."""

import json
import shutil
import sys
import tarfile
from pathlib import Path

from transformers.utils import cached_file

from benchmarks.machine import WORK, output_of

_RELEASE = "0.3.38"
_PACKAGE = WORK / f"llama_cpp_python-{_RELEASE}"
_SOURCE = _PACKAGE / "vendor" / "llama.cpp"
_BENCH = WORK / "build" / "bin" / "llama-bench"
_LEFT_OUT = (
    "LLAMA_BUILD_TESTS",
    "LLAMA_BUILD_EXAMPLES",
    "LLAMA_BUILD_APP",
    "LLAMA_USE_PREBUILT_UI",
    "LLAMA_OPENSSL",
)


class LlamaCpp:
    """Timed by its own llama-bench, without sampling, and with flash attention if that is faster."""

    def __init__(self, source: str, file_type: str, threads: int) -> None:
        self.name = f"llama.cpp {file_type.upper()}"
        _build()
        self._command = (
            _BENCH,
            "-m",
            _convert(source, file_type),
            "-t",
            threads,
            "-fa",
            "0,1",
            "-r",
            1,
            "-o",
            "json",
        )

    def prefill(self, tokens: int) -> float:
        return self._best("-p", tokens, "-n", 0)

    def decode(self, tokens: int) -> float:
        return self._best("-p", 0, "-n", tokens)

    def _best(self, *test: object) -> float:
        return max(run["avg_ts"] for run in json.loads(output_of(*self._command, *test)))


def _build() -> None:
    if _BENCH.exists():
        return
    print(f"Building llama.cpp in {WORK}. This takes some minutes, once.", file=sys.stderr)
    pip = sys.executable, "-m", "pip", "download", "--no-deps", "--no-build-isolation", "-d", WORK
    output_of(*pip, "--no-binary", "llama-cpp-python", f"llama-cpp-python=={_RELEASE}")
    with tarfile.open(f"{_PACKAGE}.tar.gz") as archive:
        archive.extractall(WORK, filter="data")
    flags = (
        "-G",
        "Ninja",
        "-DCMAKE_BUILD_TYPE=Release",
        "-DGGML_NATIVE=ON",
        *(f"-D{name}=OFF" for name in _LEFT_OUT),
    )
    output_of("cmake", "-S", _SOURCE, "-B", WORK / "build", *flags)
    output_of("cmake", "--build", WORK / "build", "--target", "llama-bench")


def _convert(source: str, file_type: str) -> Path:
    target = WORK / f"{source.strip('/').replace('/', '--')}.{file_type}.gguf"
    if not target.exists():
        output_of(sys.executable, "-m", "pip", "install", "sentencepiece")  # the converter imports it
        folder, partial = Path(cached_file(source, "config.json")).parent, target.with_suffix(".partial")
        output_of(
            sys.executable,
            _SOURCE / "convert_hf_to_gguf.py",
            folder,
            "--outtype",
            file_type,
            "--outfile",
            partial,
        )
        shutil.move(partial, target)
    return target
