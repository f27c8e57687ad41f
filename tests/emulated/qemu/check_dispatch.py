"""Needs the plugin on_qemu."""

import pytest

from cpus import ARM_CPUS, X86_CPUS, native

on_x86 = pytest.mark.skipif(not X86_CPUS, reason="there is no build for x86")


@pytest.mark.parametrize(
    ("cpu", "variants"),
    [
        (ARM_CPUS["neon"], ["neon", "generic"]),
        (ARM_CPUS["neon_dot"], ["neon_dot", "neon", "generic"]),
        (ARM_CPUS["neon_bf16"], ["neon_bf16", "neon_dot", "neon", "generic"]),
        pytest.param("qemu64", ["generic"], marks=on_x86),
        pytest.param("Haswell,check=off", ["avx2", "generic"], marks=on_x86),
        pytest.param("Haswell,check=off,-avx2", ["generic"], marks=on_x86),
        pytest.param("Haswell,check=off,-fma", ["generic"], marks=on_x86),
    ],
)
def test_a_cpu_is_offered_its_variants_fastest_first_and_refused_the_others(cpu, variants):
    there = native.on(cpu)
    assert there.supported_variants() == variants
    for lacking in {*ARM_CPUS, "avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx"} - {
        *variants
    }:
        with pytest.raises(ValueError, match="this CPU cannot run"):
            there.Executor(lacking)
