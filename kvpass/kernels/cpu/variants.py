"""A backend's name covers each build of the kernels for its instruction set; the fastest one runs."""

from functools import cache

from kvpass.kernels.cpu.extension import native


@cache
def native_backends() -> dict[str, str]:
    """The variant behind each backend that this CPU can run, fastest first."""
    backends: dict[str, str] = {}
    for variant in native.supported_variants() if native else ():
        backends.setdefault(variant.partition("_")[0], variant)
    return backends
