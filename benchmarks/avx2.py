"""Holds kvpass, llama.cpp and OpenVINO to AVX2 without VNNI. Run as a module, it is the `kvpass` command."""

import os

from kvpass.cli import main
from kvpass.kernels.cpu.variants import native_backends

_LIMIT = "ONEDNN_MAX_CPU_ISA"  # which OpenVINO obeys, and child processes inherit


def hold() -> None:
    if "avx2" not in (backends := native_backends()):
        raise SystemExit("--avx2 needs a CPU that has it.")
    backends.clear()
    backends["avx2"], os.environ[_LIMIT] = "avx2", "AVX2"


def is_held() -> bool:
    return os.environ.get(_LIMIT) == "AVX2"


if __name__ == "__main__":
    hold()
    main()
