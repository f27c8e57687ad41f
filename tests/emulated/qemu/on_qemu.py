"""A pytest plugin. The tests and torch run on the host, and the kernels on the CPUs of cpus.py."""

import pytest
from hypothesis import Phase, settings

from kvpass.kernels.cpu import extension

from cpus import BUILD, native

# qemu flushes fp16's denormals in F16C's conversions, which no real CPU does. A crash still fails these.
NEED_FP16_DENORMALS = (
    "test_every_16_bit_value_is_widened_exactly",
    "test_stored_values_are_rounded_as_torch_rounds",
    "test_paged_attention_matches_its_reference",
    "test_a_packed_linear_and_lookup_match_the_unpacked_matrix",
)


def pytest_addoption(parser):
    parser.addoption("--arm-build", required=True, help="the folder in build/ that has the kernels for Arm")
    parser.addoption("--examples", type=int, help="how many hypothesis draws for a test")


def pytest_configure(config):
    assert extension.native is native, "the host's own kernels were imported, and would be tested instead"
    native.arm_build = BUILD / config.option.arm_build
    examples = config.option.examples or settings().max_examples
    # Shrinking a failure would take minutes.
    settings.register_profile("emulated", settings(), max_examples=examples, phases=[Phase.generate])
    settings.load_profile("emulated")


@pytest.fixture(autouse=True)
def cpu_of_the_variant(request):
    if "variant" not in request.fixturenames:
        return
    native.variant = request.getfixturevalue("variant")
    if native.variant == "avx2" and request.node.originalname in NEED_FP16_DENORMALS:
        request.applymarker(pytest.mark.xfail(raises=AssertionError, reason="qemu's F16C flushes denormals"))


def pytest_unconfigure():
    for server in native.servers.values():
        server.close()
