"""A pytest plugin. The tests and torch run on the host, and the kernels on the CPUs of cpus.py."""

import pytest
from hypothesis import Phase, settings

from kvpass.kernels.cpu import extension
from kvpass.kernels.cpu.instructions.products import packing

from cpus import BUILD, native


def pytest_addoption(parser):
    parser.addoption("--arm-build", required=True, help="the folder in build/ that has the kernels for Arm")
    parser.addoption("--examples", type=int, help="how many hypothesis draws for a test")


def pytest_configure(config):
    assert extension.native is native, "the host's own kernels were imported, and would be tested instead"
    native.arm_build = BUILD / config.option.arm_build
    examples = config.option.examples or settings().max_examples
    # Shrinking a failure would take minutes.
    settings.register_profile(
        "emulated", settings(), max_examples=examples, phases=[Phase.generate], report_multiple_bugs=False
    )
    settings.load_profile("emulated")


@pytest.fixture(autouse=True)
def cpu_of_the_variant(request):
    packing.cache_clear()  # its objects live in one CPU's process
    if "variant" not in request.fixturenames:
        return
    native.variant = request.getfixturevalue("variant")
    # qemu's F16C is inexact, so avx2's numbers are left to real CPUs. A crash still fails the test.
    if native.variant == "avx2":
        request.applymarker(pytest.mark.xfail(raises=AssertionError, reason="qemu flushes fp16 denormals"))


def pytest_unconfigure():
    for server in native.servers.values():
        server.close()
