"""A backend's name covers each build of the kernels for its instruction set; the fastest one runs."""

from functools import cache
from typing import Any

from kvpass.kernels.cpu.extension import native


@cache
def native_backends() -> dict[str, str]:
    """The variant behind each backend that this CPU can run, fastest first."""
    backends: dict[str, str] = {}
    for variant in native.supported_variants() if native else ():
        backends.setdefault(backend_of(variant), variant)
    return backends


def backend_of(variant: str) -> str:
    return variant.partition("_")[0]


def variant_statuses() -> list[Any]:
    """Each variant's `name`, its `unit`, whether the CPU `has_unit`, and any `obstacle`. Slowest first."""
    return native.variant_statuses() if native else []


def numerics_of(variant: str, multiplies_bf16: bool) -> str:
    """The variant that this one gives the bits of. What is stored goes by that, so that the two share it."""
    if variant == "amx" and not multiplies_bf16:
        return "avx512_bf16"
    return "avx2" if variant == "avx2_vnni" else variant


def rounding_backends() -> dict[str, str]:
    """Those that round weights and restore compact blocks. Their bits do not depend on access to AMX."""
    return {name: numerics_of(variant, True) for name, variant in native_backends().items() if name != "amx"}
