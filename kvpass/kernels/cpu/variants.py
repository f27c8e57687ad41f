"""A backend's name covers each build of the kernels for its instruction set; the fastest one runs."""

from functools import cache

import kvpass.kernels.cpu._native as native


@cache
def native_backends() -> dict[str, str]:
    """The variant behind each backend that this CPU can run, fastest first."""
    backends: dict[str, str] = {}
    for variant in native.supported_variants():
        backends.setdefault(variant.partition("_")[0], variant)
    return backends
